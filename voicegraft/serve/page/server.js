/** The page's side of the server: what the model takes, and one conversation with it. */

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function call(path, options = {}) {
  const response = await fetch(path, options);
  if (response.ok) return response;
  // A proxy's own error is no JSON.
  const { error } = await response.json().catch(() => ({ error: `The server answers ${response.status}.` }));
  throw new Refusal(response.status, error);
}

export async function about() {
  return (await call("about")).json();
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

export class Conversation {
  #id = null; // a promise

  /** Yields a reply's events. If the server has lost the conversation, a new one begins, with a `forgot` event. */
  async *reply(body, signal) {
    let response;
    try {
      response = await this.#post(body, signal);
    } catch (error) {
      if (error.status !== 404) throw error;
      this.#id = null;
      yield { forgot: true };
      response = await this.#post(body, signal);
    }
    yield* events(response);
  }

  async #post(body, signal) {
    this.#id ??= call("conversations", { method: "POST" }).then(
      async (response) => (await response.json()).id,
      (error) => {
        this.#id = null;
        throw error;
      },
    );
    const headers = { "Content-Type": typeof body === "string" ? "text/plain; charset=utf-8" : "application/octet-stream" };
    return call(`conversations/${await this.#id}`, { method: "POST", body, signal, headers });
  }

  end() {
    this.#id?.then((id) => fetch(`conversations/${id}`, { method: "DELETE", keepalive: true })).catch(() => {});
    this.#id = null;
  }
}
