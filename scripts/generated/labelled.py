"""Sentences to classify. They are model-written and model-labelled."""

from __future__ import annotations

from typing import Any, NamedTuple


class Task(NamedTuple):
    question: str
    sentences: dict[Any, str]  # for each option, one on a line

    @property
    def rows(self) -> list[tuple[str, Any]]:
        return [
            (line.strip(), label)
            for label, text in self.sentences.items()
            for line in text.strip().split("\n")
        ]


# The method of `decide` was chosen on these.
CHOSEN_ON = {
    "support": Task(
        "Which team should handle this message?",
        {
            "billing": """
                I was charged twice for my March subscription.
                Why is there an extra fee of $12 on my invoice?
                Please refund the payment that you took yesterday.
                My card was declined, but the money has left my bank.
                Can I get a receipt that shows the tax?
                The price went up and nobody told me.""",
            "shipping": """
                My parcel has not arrived after three weeks.
                The courier left the box at the wrong house.
                Can you deliver my order before Friday?
                The tracking number shows no movement since Monday.
                Do you send packages to New Zealand?
                The delivery driver never rang the bell.""",
            "technical": """
                The app crashes whenever I open the camera.
                I get error 502 when I upload a file.
                The page stays blank after the latest update.
                Bluetooth keeps disconnecting from my laptop.
                Your API returns malformed JSON for large queries.
                The software freezes when I print.""",
            "account": """
                I forgot my password and cannot sign in.
                How do I change the email address on my profile?
                Please delete my profile and all my personal data.
                Someone else has logged in under my username.
                I would like to merge my two logins.
                How can I update my display name?""",
        },
    ),
    "topic": Task(
        "What is this text about?",
        {
            "sports": """
                The striker scored twice in the second half.
                She broke the national record in the 400 metres.
                Rain stopped the tennis final for two hours.
                The coach was fired after six straight defeats.
                He won the mountain stage by forty seconds.
                The home side needs one win to reach the playoffs.""",
            "politics": """
                Parliament passed the bill by a narrow majority.
                The mayor will not seek a third term.
                Opposition parties demanded an early election.
                The two presidents signed a border treaty.
                Turnout in the referendum was the lowest on record.
                The minister resigned after a vote of no confidence.""",
            "science": """
                Astronomers found water vapour around a distant planet.
                The enzyme breaks down plastic within a day.
                A fossil shows that these dinosaurs had feathers.
                Physicists measured the mass of the neutrino.
                The gene controls how cells repair their DNA.
                Ice cores reveal the climate of the last million years.""",
            "business": """
                Quarterly profits fell by a fifth at the carmaker.
                The two airlines have agreed to merge.
                Shares jumped after the retailer raised its forecast.
                The start-up raised forty million from investors.
                The chain will close ninety shops to cut costs.
                The bank named a new chief executive.""",
        },
    ),
    "sentiment": Task(
        "What is the sentiment of this review?",
        {
            "negative": """
                It broke after two days, and support ignored me.
                The soup was cold and the waiter was rude.
                A waste of money.
                I fell asleep halfway through this dull film.
                The room smelled of smoke and the bed sagged.
                The battery barely lasts an hour.
                I will never order from them again.
                The seams came apart in the first wash.""",
            "neutral": """
                The package contains two cables and a manual.
                The hotel is three streets from the station.
                It comes in blue and in grey.
                We ate there on a Tuesday.
                The film runs for about two hours.
                It is an average kettle, neither good nor bad.
                I bought the medium size.
                The book has twelve chapters.""",
            "positive": """
                Best headphones I have ever owned.
                The staff were kind and the food was delicious.
                It works perfectly and was easy to set up.
                I could not put this book down.
                We had a wonderful stay and will be back.
                Great value, and it arrived early.
                My kids play with it every day and adore it.
                The picture is sharp and the colours are gorgeous.""",
        },
    ),
    "complaint": Task(
        "Is the writer complaining?",
        {
            True: """
                This is the third time that my order is late.
                Nobody has answered my emails for a week.
                Your technician left mud all over my carpet.
                The noise from the building site is unbearable.
                I paid for a sea view and got a car park.
                The lift is broken yet again.
                I am fed up with these hidden fees.
                The bread you sold me was mouldy.
                I waited an hour and was never served.
                Your update ruined a program that used to work.""",
            False: """
                Thank you for the quick reply.
                What time do you open on Sunday?
                The flowers arrived, and they are lovely.
                I would like to book a table for four.
                See you at the meeting tomorrow.
                Your team did a splendid job.
                Please find the signed form attached.
                Do you have this jacket in green?
                Happy birthday, and many more to come!
                We have moved to a new office.""",
        },
    ),
}
# These were first tried afterwards.
HELD_OUT = {
    "emotion": Task(
        "Which emotion does the writer feel?",
        {
            "joy": """
                I got the job, and I can't stop smiling!
                What a glorious morning to be alive.
                We are having a baby!
                I laughed with my friends all evening.
                Dancing in the kitchen to my favourite song.""",
            "sadness": """
                My old dog died last night.
                I miss her more every day.
                Nobody came to my party, and I cried.
                The house feels so empty since he left.
                I keep looking at the photos and weeping.""",
            "anger": """
                How dare they lie to my face!
                I am furious that he took my car again.
                That idiot cut me off, and I wanted to scream.
                Stop touching my things, for the last time!
                They cheated me, and they will pay for it.""",
            "fear": """
                I heard footsteps downstairs and froze.
                I am terrified of tomorrow's operation.
                The plane began to shake, and I gripped my seat.
                What if the test shows something bad?
                Something is moving in the dark behind me.""",
        },
    ),
    "intent": Task(
        "What does the user want?",
        {
            "play music": """
                Put on some jazz.
                I want to hear the new album.
                Shuffle my running playlist.
                Give me something with guitars.
                Next song, please.""",
            "set an alarm": """
                Wake me at six.
                I need to be up by half past seven.
                Ring at noon tomorrow.
                Make sure I don't oversleep on Monday.
                Buzz me in twenty minutes.""",
            "check the weather": """
                Will it rain today?
                How cold is it outside?
                Do I need an umbrella?
                Is there snow on the way?
                What is the forecast for Saturday?""",
            "order food": """
                Get me a large pizza.
                I'd like sushi delivered.
                Two burgers and fries to my address.
                I'm hungry, so send for a curry.
                Have the noodle place bring my usual.""",
        },
    ),
    "food": Task(
        "Is this text about food?",
        {
            True: """
                Simmer the lentils until they are soft.
                These peaches are perfectly ripe.
                We had pancakes for breakfast.
                The cheese goes well with rye bread.
                Add a pinch of salt to the dough.
                Her lasagne feeds eight.
                The stew needs more garlic.
                I packed a sandwich and an apple.""",
            False: """
                The train leaves from platform nine.
                He is learning to play the cello.
                The roof needs new tiles.
                My passport expires in June.
                The compiler reported three errors.
                They planted a flag on the summit.
                The lecture begins at ten.
                She painted the fence white.""",
        },
    ),
}
