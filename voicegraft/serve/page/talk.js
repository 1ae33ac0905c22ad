import { Player, record } from "./sound.js";

const SHORTEST_SECONDS = 0.3;
const PART_LABELS = { transcript: "Heard", text: "Written" };
const STOP_NOTES = {
  text_length: "the text reached its limit",
  speech_length: "the speech reached its limit",
  repetition: "it began to repeat itself",
  context: "the conversation is full",
};

const [turns, status, talk, file, text] = ["turns", "status", "talk", "file", "text"].map((id) =>
  document.getElementById(id),
);
const player = new Player();
let conversation = null; // a promise of its id and the server's limits
let replying = new AbortController();
let recording = null; // a promise, while the button is held

/** The one place where words reach the page, and only ever as text. */
function add(parent, tag, className, words = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: words, dir: "auto" });
  return parent.appendChild(element);
}

async function post(path, options = {}) {
  const response = await fetch(path, { method: "POST", ...options });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

function opened() {
  conversation ??= post("conversations").then(
    (response) => response.json(),
    (error) => {
      conversation = null;
      throw error;
    },
  );
  return conversation;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let block = await reader.read(); !block.done; block = await reader.read()) {
    const lines = (pending + block.value).split("\n");
    pending = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}

function interrupt() {
  replying.abort();
  player.stop();
}

async function show(reply, response, started, signal) {
  const note = add(reply, "p", "note");
  const [parts, chunks] = [{}, []];
  for await (const event of events(response)) {
    signal.throwIfAborted();
    if (event.error) throw new Error(event.error);
    if (event.text) {
      parts[event.part] ??= reply.insertBefore(add(reply, "p", "words"), note);
      if (PART_LABELS[event.part]) parts[event.part].dataset.label = PART_LABELS[event.part];
      parts[event.part].append(event.text);
    } else if (event.audio) {
      if (!chunks.length) note.append(`First audio after ${((performance.now() - started) / 1000).toFixed(2)} s`);
      const bytes = Uint8Array.from(atob(event.audio), (character) => character.charCodeAt(0));
      chunks.push({ samples: new Float32Array(bytes.buffer), rate: event.rate });
      player.play(chunks.at(-1));
    } else if (event.stop_reason) {
      if (STOP_NOTES[event.stop_reason]) add(reply, "p", "note", `Cut short: ${STOP_NOTES[event.stop_reason]}.`);
      if (!chunks.length && !Object.keys(parts).length) note.append("The reply is empty.");
      reply.dataset.stopReason = event.stop_reason;
    }
    turns.scrollTop = turns.scrollHeight;
  }
  if (!chunks.length) return;
  add(note, "button", "", "Play again").onclick = () => {
    player.stop();
    for (const chunk of chunks) player.play(chunk);
  };
}

async function send(label, body, type) {
  interrupt();
  const [{ signal }, started] = [(replying = new AbortController()), performance.now()];
  status.textContent = "";
  add(add(turns, "div", "user"), "p", "", label);
  const reply = add(turns, "div", "reply");
  turns.scrollTop = turns.scrollHeight;
  try {
    const { id, limits } = await opened();
    if (body.size > limits.upload_bytes) throw new Error(`The upload is over ${limits.upload_bytes / 1e6} MB.`);
    const response = await post(`conversations/${id}`, { body, signal, headers: { "Content-Type": type } });
    await show(reply, response, started, signal);
  } catch (error) {
    if (signal.aborted) add(reply, "p", "note", "Interrupted.");
    else add(reply, "p", "error", error instanceof TypeError ? "The server does not answer." : error.message);
    turns.scrollTop = turns.scrollHeight;
  }
}

function startTalking() {
  if (recording) return;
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
  else await send(`Speech, ${seconds.toFixed(1)} s`, blob, "application/octet-stream");
}

function endConversation() {
  interrupt();
  conversation?.then(({ id }) => fetch(`conversations/${id}`, { method: "DELETE", keepalive: true })).catch(() => {});
  conversation = null;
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
    if (event.code !== "Space" || ![document.body, talk].includes(event.target)) return;
    event.preventDefault();
    if (!event.repeat) act();
  });
}
document.getElementById("choose").onclick = () => file.click();
file.onchange = () => {
  if (file.files.length) send(file.files[0].name, file.files[0], "application/octet-stream");
  file.value = "";
};
document.getElementById("typing").onsubmit = (event) => {
  event.preventDefault();
  if (text.value.trim()) send(text.value, text.value, "text/plain; charset=utf-8");
  text.value = "";
};
document.getElementById("restart").onclick = window.onpagehide = endConversation;
