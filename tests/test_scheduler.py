"""The scheduler and its count of cells, against a model of the engine's cache."""

from hypothesis import given, settings
from hypothesis import strategies as st

from llamapy._loop.jobs import Job
from llamapy._loop.scheduler import Scheduler


class Cells:
    """Each sequence is a list of cells, and copying one shares them."""

    on_gpu, n_batch, n_ubatch = False, 16, 16

    def __init__(self, n_ctx, n_seq_max, rewinds):
        self.n_ctx, self.n_seq_max, self.rewinds = n_ctx, n_seq_max, rewinds
        self.seqs = [[] for _ in range(n_seq_max)]

    def clear(self, seqs):
        for seq in seqs:
            self.seqs[seq] = []

    def trim(self, seq, length):
        assert self.rewinds
        del self.seqs[seq][length:]
        return True

    def copy(self, source, target):
        assert not self.seqs[target]
        self.seqs[target] = self.seqs[source].copy()

    def can_resume(self, seq, length):
        return True

    def used(self):
        return len({id(cell) for cells in self.seqs for cell in cells})


class Counting(Job):
    def __init__(self, tokens, more):
        super().__init__(tokens)
        self.more = more

    def growth(self):
        return self.more

    def steps_ahead(self, context):
        return max(1, min(self.more, context.n_ctx - len(self.tokens))) if self.generating else 1

    def advance(self, context, run, row, sampled):
        if run.pos + len(run.tokens) == len(self.tokens):
            self.generating, self.more = True, self.more - len(sampled)
            self.tokens += sampled
            if self.more < 0 or len(self.tokens) >= context.n_ctx:
                self.finish()
        seen = [cell[0] for cell in context.seqs[run.seq]]
        assert seen == self.tokens[: len(seen)]


prompts = st.lists(st.sampled_from([[0] * 18, [1], [0], [2] * 5]), min_size=1, max_size=4).map(
    lambda p: [token for part in p for token in part]
)
events = st.tuples(
    prompts, st.integers(0, 40), st.integers(0, 3), st.sampled_from(["", "", "cancel", "abort"])
)


@settings(max_examples=300)
@given(
    st.lists(events, max_size=15), st.integers(72, 120), st.integers(1, 5), st.booleans(), st.integers(1, 9)
)
def test_every_job_ends_with_its_own_tokens_and_within_the_cache(script, n_ctx, n_seq_max, rewinds, burst):
    cells = Cells(n_ctx, n_seq_max, rewinds)
    scheduler, jobs = Scheduler(cells), []

    def step(abort=False):
        if scheduler.changed:
            scheduler.admit()
        runs = scheduler.plan()
        assert sum(len(run.tokens) for run in runs.values()) <= cells.n_batch
        steps = min(scheduler.steps(runs), burst) if runs else 1
        sampled = [[(run.pos + n) % 2 for n in range(steps)] for run in runs.values()]
        for run, tokens in zip(runs.values(), sampled, strict=True):
            assert run.tokens and run.pos == len(cells.seqs[run.seq])
            cells.seqs[run.seq] += [[token] for token in (*run.tokens, *tokens[:-1])]
        assert cells.used() <= n_ctx
        scheduler.roll_back(runs) if abort else scheduler.advance(runs, sampled)
        assert cells.used() == n_ctx - scheduler.cache.free

    for prompt, more, steps, mishap in script:
        jobs.append(Counting(prompt, more))
        scheduler.add(jobs[-1])
        for _ in range(steps):
            step()
        if mishap == "cancel":
            jobs[len(jobs) // 2].cancelled = True
            scheduler.drop_cancelled()
        elif mishap == "abort":
            step(abort=True)
    for _ in range(100 * len(jobs)):
        if scheduler.running or scheduler.waiting:
            step()
    assert [(job.done, job.error) for job in jobs] == [(True, None)] * len(jobs)
