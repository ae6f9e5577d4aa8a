// Every URL is relative, so that the page works under a mount path. Text is only ever set as text.

import { blocksOf, element } from "./markdown.js";

const POLL = 2000; // milliseconds
const PATIENCE = 4000; // for the server's health, after which it counts as frozen
const DOUBLE_CLICK = 500;
const byId = (id) => document.getElementById(id);

let key = sessionStorage.getItem("key") ?? "";
let models = {};
// Each has `text`, and any `picture`, and its `reply`, `thought` and `note`. What shows is made from these alone.
let turns = [];
let picture = null; // of the draft, as a data: URL
let reading = null; // a promise, while its file is read
let running = null; // the AbortController of the reply that streams
let wantedModel = "";

function headers() {
  // A header holds bytes, and the server compares them with its key in UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  return { "content-type": "application/json", ...(key && { authorization: `Bearer ${bytes}` }) };
}

// The models

function placementOf(model) {
  return Object.entries(model.placement)
    .map(([device, { layers, bytes }]) => `${device}: ${layers} layers, ${Math.ceil(bytes / 2 ** 20)} MiB`)
    .join("; ");
}

function showModels() {
  const cell = (text, className = "") => element("td", { className }, text);
  byId("models").replaceChildren(
    ...Object.entries(models).map(([name, model]) => {
      const state = model.restarts ? `${model.state} (restarts: ${model.restarts})` : model.state;
      const cells = [cell(name), cell(state, model.state), cell(placementOf(model)), cell(model.requests)];
      return element("tr", {}, ...cells);
    }),
  );
  const names = Object.keys(models).filter((name) => models[name].generates);
  const select = byId("model");
  if (names.join() !== [...select.options].map((option) => option.value).join()) {
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === wantedModel)));
  }
  byId("chat-form").hidden = !names.length;
  showPictures();
}

async function refresh() {
  let health;
  try {
    health = await (await fetch("health", { headers: headers(), signal: AbortSignal.timeout(PATIENCE) })).json();
  } catch {
    Object.assign(byId("status"), { textContent: "the server does not answer", className: "down" });
    for (const model of Object.values(models)) Object.assign(model, { state: "unknown", placement: {}, requests: "" });
    showModels();
    return;
  }
  Object.assign(byId("status"), { textContent: health.status, className: health.status });
  const needsKey = !health.models;
  const offersKey = needsKey || Boolean(health.has_keys);
  const hasChanged = byId("key-form").hidden === offersKey || document.querySelector("main").hidden !== needsKey;
  byId("key-form").hidden = !offersKey;
  document.querySelector("main").hidden = needsKey;
  byId("key-problem").textContent = offersKey && key ? "That key is wrong." : "";
  models = health.models ?? {};
  showModels();
  if (hasChanged) byId(needsKey ? "key" : "text").focus();
}

// The draft

const takesPictures = () => models[byId("model").value]?.takes_images ?? true;

function showPictures() {
  const areLeftOut = !takesPictures() && turns.some((turn) => turn.picture);
  byId("chat").classList.toggle("blind", areLeftOut);
  byId("notice").textContent = areLeftOut ? "This model takes only text, so it gets the chat without its pictures." : "";
  byId("attached").hidden = !picture;
  if (picture && byId("preview").src !== picture) byId("preview").src = picture;
}

function pictureProblem() {
  const others = Object.keys(models).filter((name) => models[name].takes_images);
  const advice = others.length ? `Choose ${others.join(" or ")}, or remove the picture.` : "Remove the picture.";
  return `${byId("model").value} takes only text. ${advice}`;
}

function save() {
  const state = { turns, picture, text: byId("text").value, model: byId("model").value || wantedModel };
  const withoutPictures = (name, value) => (name === "picture" ? null : value);
  for (const replacer of [null, withoutPictures]) {
    try {
      return sessionStorage.setItem("chat", JSON.stringify(state, replacer));
    } catch {
      // A tab can keep only a few megabytes.
    }
  }
}

function restore() {
  const state = JSON.parse(sessionStorage.getItem("chat")) ?? { turns: [], picture: null, text: "", model: "" };
  ({ turns, picture, text: byId("text").value, model: wantedModel } = state);
  for (const turn of turns) {
    turn.note ||= "Stopped.";
    new Exchange(turn);
  }
}

// The chat

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(reader.result),
      onerror: () => reject(reader.error),
    });
    reader.readAsDataURL(file);
  });
}

function keepingTheEndInView(change) {
  const page = document.scrollingElement;
  const wasAtEnd = page.scrollHeight - page.scrollTop - page.clientHeight < 80;
  change();
  if (wasAtEnd) page.scrollTop = page.scrollHeight;
}

// One turn, as it shows.
class Exchange {
  thought = element("div");
  details = element("details", { open: true }, element("summary", {}, "Thoughts"), this.thought);
  text = element("div", { className: "text" });
  footer = element("footer");
  reply = element("article", { className: "assistant" }, this.details, this.text, this.footer);

  constructor(turn) {
    const shown = turn.picture ? [element("img", { src: turn.picture, alt: "Your picture" })] : [];
    this.turn = turn;
    this.asked = element("article", { className: "user" }, ...shown, turn.text);
    byId("chat").append(this.asked, this.reply);
    this.show();
  }

  show() {
    const { reply, thought, note, isCut } = this.turn;
    this.details.hidden = !thought;
    this.thought.textContent = thought;
    // Blocks that have not changed stay, so that they can be selected and copied while the rest comes.
    const blocks = blocksOf(reply);
    const content = (block) => (block?.querySelector("pre") ?? block)?.outerHTML;
    const nSame = blocks.findIndex((block, index) => content(block) !== content(this.text.children[index]));
    const nKept = nSame < 0 ? blocks.length : nSame;
    while (this.text.children.length > nKept) this.text.lastChild.remove();
    this.text.append(...blocks.slice(nKept));
    this.footer.textContent = note || (reply || thought ? "" : "Waiting for the first token…");
    this.footer.className = isCut ? "problem" : "";
    this.reply.ariaBusy = String(!note);
  }

  showSoon() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      keepingTheEndInView(() => this.show());
    });
  }
}

function messagesOf(chat) {
  return chat.flatMap(({ text, picture, reply, thought }) => {
    const parts = [{ type: "image_url", image_url: { url: picture } }, { type: "text", text }];
    const asked = { role: "user", content: picture && takesPictures() ? parts : text };
    return [asked, { role: "assistant", content: reply, reasoning_content: thought }];
  });
}

function speedOf(usage, began, firstToken) {
  const { completion_tokens: made, prompt_tokens: read, prompt_tokens_details: { cached_tokens: cached } } = usage;
  const now = performance.now();
  const first = firstToken ?? now;
  const rate = made > 1 && now > first ? ` at ${((made - 1) / ((now - first) / 1000)).toFixed(1)} tokens/s` : "";
  return `${made} tokens${rate}; the first after ${((first - began) / 1000).toFixed(2)} s; ${cached} of ${read} were cached`;
}

async function streamInto(exchange, signal) {
  const [{ turn }, began] = [exchange, performance.now()];
  const request = { model: byId("model").value, messages: messagesOf(turns).slice(0, -1), stream: true };
  const body = JSON.stringify({ ...request, stream_options: { include_usage: true } });
  const response = await fetch("v1/chat/completions", { method: "POST", headers: headers(), body, signal });
  if (!response.ok) {
    const answer = await response.json().catch(() => null);
    throw new Error(answer?.error?.message ?? `The server answered ${response.status}.`);
  }
  let firstToken = null;
  for await (const { error, usage, choices: [choice] = [] } of eventsOf(response)) {
    if (error) throw new Error(error.message);
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (content || reasoning) firstToken ??= performance.now();
    turn.reply += content ?? "";
    turn.thought += reasoning ?? "";
    turn.isCut ||= choice?.finish_reason === "length";
    if (usage) turn.note = (turn.isCut ? "Cut short at its limit. " : "") + speedOf(usage, began, firstToken);
    exchange.showSoon();
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("text").focus();
}

// A message that got no reply at all leaves the chat, and comes back to be sent again.
function takeBack({ turn, asked, reply }, problem) {
  turns = turns.filter((each) => each !== turn);
  asked.remove();
  reply.remove();
  byId("text").value = [turn.text, byId("text").value].filter(Boolean).join("\n");
  picture ??= turn.picture;
  byId("problem").textContent = problem;
}

async function send() {
  await reading;
  const text = byId("text").value;
  if (running || !(text.trim() || picture)) return;
  byId("problem").textContent = picture && !takesPictures() ? pictureProblem() : "";
  if (byId("problem").textContent) return;
  setRunning(new AbortController());
  const turn = { text, picture, reply: "", thought: "", note: "", isCut: false };
  turns.push(turn);
  const exchange = new Exchange(turn);
  [byId("text").value, picture] = ["", null];
  showPictures();
  document.scrollingElement.scrollTop = document.scrollingElement.scrollHeight;
  try {
    await streamInto(exchange, running.signal);
  } catch (error) {
    const problem = error instanceof TypeError ? "The connection to the server failed." : error.message;
    if (error.name === "AbortError") turn.note = "Stopped.";
    else if (turn.reply || turn.thought) Object.assign(turn, { note: `Cut short. ${problem}`, isCut: true });
    else takeBack(exchange, problem);
  }
  keepingTheEndInView(() => exchange.show());
  setRunning(null);
  showPictures();
  save();
  refresh();
}

function clear() {
  running?.abort();
  turns = [];
  byId("chat").replaceChildren();
  byId("problem").textContent = "";
  showPictures();
}

// Send and Stop take turns in one place, so the second click of two would undo the first.
let clickedAt = -Infinity;
function onSingleClick(id, action) {
  byId(id).addEventListener("click", (event) => {
    if (event.timeStamp - clickedAt > DOUBLE_CLICK) action();
    clickedAt = event.timeStamp;
  });
}

onSingleClick("send", send);
onSingleClick("stop", () => running?.abort());
byId("text").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
});
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
byId("clear").addEventListener("click", () => {
  clear();
  byId("text").focus();
});
byId("image").addEventListener("change", ({ target }) => {
  const [file] = target.files;
  if (!file) return;
  reading = dataUrlOf(file)
    .then((url) => (picture = url), () => (byId("problem").textContent = `${file.name} cannot be read.`))
    .then(showPictures);
  target.value = "";
});
byId("detach").addEventListener("click", () => {
  [picture, byId("problem").textContent] = [null, ""];
  showPictures();
});
byId("model").addEventListener("change", () => {
  byId("problem").textContent = "";
  showPictures();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  clear(); // the chat may have been another tenant's
  key = byId("key").value.trim();
  sessionStorage.setItem("key", key);
  refresh();
});
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save);

restore();
refresh();
setInterval(() => document.hidden || refresh(), POLL);
