"""What the browser's fake microphone plays, and scripts that count the seconds that a page has played."""

MICROPHONE_PITCH = 700
COUNTING_PLAYBACK = """{
  const start = AudioBufferSourceNode.prototype.start;
  window.played = 0;
  AudioBufferSourceNode.prototype.start = function (when) {
    this.addEventListener("ended", () => (window.played += this.buffer.duration));
    start.call(this, when);
  };
}"""
UNTIL_PLAYED = """async seconds => {
  for (let tries = 0; tries < 400 && played < seconds; tries++) await new Promise(go => setTimeout(go, 50));
}"""
