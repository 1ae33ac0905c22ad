import { Conversation, about } from "./server.js";
import { Player, record } from "./sound.js";

const SHORTEST_SECONDS = 0.3;
const PART_LABELS = { transcript: "Heard", text: "Written" };
const STOP_NOTES = {
  text_length: "the text reached its limit",
  speech_length: "the speech reached its limit",
  repetition: "it began to repeat itself",
  context: "the conversation is full",
};

const element = (id) => document.getElementById(id);
const [turns, status, talk, file, text, stop] = ["turns", "status", "talk", "file", "text", "stop"].map(element);
const player = new Player();
const conversation = new Conversation();
let model = null; // what the server says of it
let replying = null; // the means to abort the reply that is coming in
let recording = null; // a promise, while the button is held

/** The one place where words reach the page, and only ever as text. */
function add(parent, tag, className, words = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: words, dir: "auto" }));
}

async function introduce() {
  model = await about();
  const { name, summary, hears, reads, remembers, limits } = model;
  const takes = [
    hears && `speech of up to ${limits.audio_seconds} s`,
    reads && `text of up to ${limits.text_characters.toLocaleString("en")} characters`,
  ].filter(Boolean);
  element("about").textContent =
    `The model is ${name}. ${summary} It takes ${takes.join(" or ")}` +
    `${hears ? (reads ? "" : ", and no typed text") : ", and no speech"}. ` +
    (remembers ? "It remembers the conversation." : "It takes each turn by itself.");
  talk.hidden = element("choose").hidden = !hears;
  text.hidden = element("send").hidden = !reads;
  text.placeholder = hears ? "Or type" : "Type";
  turns.dataset.hint = hears ? "Hold the button or the space bar, and speak." : "Type a message.";
}

function showWhetherStoppable() {
  stop.disabled = !replying && !player.isPlaying;
}

function interrupt() {
  replying?.abort();
  replying = null;
  player.stop();
}

/** Shows and plays a reply as it comes, and collects its sound in `chunks`. */
async function show(events, { user, reply, note }, chunks, signal) {
  const started = performance.now();
  const parts = {};
  for await (const event of events) {
    signal.throwIfAborted();
    if (event.error) throw new Error(event.error);
    if (event.forgot) {
      if (model?.remembers) add(reply, "p", "note", "The server had lost the earlier turns, so this one begins anew.");
    } else if (event.text) {
      if (!parts[event.part]) {
        parts[event.part] = add(user, "p", "words");
        if (event.part !== "transcript") note.before(parts[event.part]);
        if (PART_LABELS[event.part]) parts[event.part].dataset.label = PART_LABELS[event.part];
      }
      parts[event.part].append(event.text);
    } else if (event.audio) {
      if (!chunks.length) note.append(`First audio after ${((performance.now() - started) / 1000).toFixed(2)} s`);
      const bytes = Uint8Array.from(atob(event.audio), (character) => character.charCodeAt(0));
      chunks.push({ samples: new Float32Array(bytes.buffer), rate: event.rate });
      player.play(chunks.at(-1));
    } else if (event.stop_reason) {
      if (STOP_NOTES[event.stop_reason]) add(reply, "p", "note", `Cut short: ${STOP_NOTES[event.stop_reason]}.`);
      if (!chunks.length && !reply.querySelector(".words")) note.append("The reply is empty.");
      reply.dataset.stopReason = event.stop_reason;
    }
    turns.scrollTop = turns.scrollHeight;
  }
}

function showFailure(error, { user, reply }, retry) {
  const isUnreachable = error instanceof TypeError;
  const line = add(reply, "p", "error", isUnreachable ? "The server does not answer." : error.message);
  if (!isUnreachable && !(error.status >= 500)) return; // the same turn would be refused again
  add(line, "button", "", "Try again").onclick = () => {
    user.remove();
    reply.remove();
    retry();
  };
}

/** `body` is typed text, or a recording's file. */
async function send(label, body) {
  interrupt();
  const own = (replying = new AbortController());
  showWhetherStoppable();
  status.textContent = "";
  const user = add(turns, "div", "user");
  const reply = add(turns, "div", "reply");
  const turn = { user, reply, note: add(reply, "p", "note") };
  const chunks = [];
  add(user, "p", "", label);
  turns.scrollTop = turns.scrollHeight;
  try {
    await introduce(); // the server may have been started again, with another model
    const most = model.limits.upload_bytes;
    if (body.size > most) throw new Error(`The upload is over ${most / 1e6} MB.`);
    await show(conversation.reply(body, own.signal), turn, chunks, own.signal);
  } catch (error) {
    if (own.signal.aborted) add(reply, "p", "note", "Interrupted.");
    else showFailure(error, turn, () => send(label, body));
  }
  if (replying === own) replying = null;
  showWhetherStoppable();
  if (chunks.length) {
    add(turn.note, "button", "", "Play again").onclick = () => {
      interrupt();
      for (const chunk of chunks) player.play(chunk);
    };
  }
  turns.scrollTop = turns.scrollHeight;
}

function startTalking() {
  if (recording || talk.hidden) return;
  interrupt();
  const own = (recording = record().then(
    (recorder) => {
      if (recording === own) talk.textContent = "Release to send";
      talk.classList.toggle("recording", recording === own);
      return recorder;
    },
    (error) => void (status.textContent = `Cannot use the microphone: ${error.message}.`),
  ));
}

async function stopTalking() {
  const own = recording;
  recording = null;
  talk.textContent = "Hold to talk";
  talk.classList.remove("recording");
  const recorder = await own;
  if (!recorder) return;
  const { blob, seconds } = await recorder.stop();
  if (seconds < SHORTEST_SECONDS) status.textContent = "Keep the button held while you speak.";
  else await send(`Speech, ${seconds.toFixed(1)} s`, blob);
}

function endConversation() {
  interrupt();
  conversation.end();
  turns.replaceChildren();
  status.textContent = "";
}

talk.onpointerdown = (event) => {
  talk.setPointerCapture(event.pointerId);
  startTalking();
};
talk.onpointerup = talk.onpointercancel = window.onblur = stopTalking;
talk.oncontextmenu = (event) => event.preventDefault();
for (const [name, act] of [["keydown", startTalking], ["keyup", stopTalking]]) {
  addEventListener(name, (event) => {
    if (event.code !== "Space" || event.target === text || talk.hidden) return;
    event.preventDefault(); // or the button that was last clicked would fire again
    if (!event.repeat) act();
  });
}
element("choose").onclick = () => file.click();
file.onchange = () => {
  if (file.files.length) send(file.files[0].name, file.files[0]);
  file.value = "";
};
element("typing").onsubmit = (event) => {
  event.preventDefault();
  if (text.value.trim()) send(text.value, text.value);
  text.value = "";
};
element("restart").onclick = window.onpagehide = endConversation;
stop.onclick = interrupt;
player.onchange = showWhetherStoppable;
introduce().catch(() => (status.textContent = "The server does not answer."));
