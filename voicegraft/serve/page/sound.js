const LEAD_SECONDS = 0.05;

/** Plays chunks back to back, as they arrive. */
export class Player {
  #context = null;
  #sources = new Set();
  #next = 0;
  onchange = () => {};

  get isPlaying() {
    return this.#sources.size > 0;
  }

  play({ samples, rate }) {
    // At the chunks' own rate: resampling each one apart would click where they meet.
    this.#context ??= new AudioContext({ sampleRate: rate });
    this.#context.resume();
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: rate });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => {
      this.#sources.delete(source);
      this.onchange();
    };
    if (this.#next <= this.#context.currentTime) {
      this.#next = Math.ceil((this.#context.currentTime + LEAD_SECONDS) * rate) / rate;
    }
    source.start(this.#next);
    this.#next += buffer.duration;
    this.#sources.add(source);
    this.onchange();
  }

  stop() {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#next = 0;
    this.onchange();
  }
}

/** Opens the microphone. The result's `stop` closes it again, and gives what was recorded. */
export async function record() {
  if (!navigator.mediaDevices) throw new Error("browsers allow it only on localhost or over HTTPS");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const recorder = new MediaRecorder(stream);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
  recorder.start();
  const started = performance.now();
  return {
    async stop() {
      const seconds = (performance.now() - started) / 1000;
      recorder.stop();
      const blob = await recorded;
      for (const track of stream.getTracks()) track.stop();
      return { blob, seconds };
    },
  };
}
