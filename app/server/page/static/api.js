// Requests to our own server.

// The secret stays in the address and is never stored: another program may serve this origin tomorrow.
const secret = () => encodeURIComponent(new URLSearchParams(location.hash.slice(1)).get("secret") ?? "");
const UNREACHABLE = "mlx-run is not answering. Start it again with `mlx-run menubar` or `mlx-run serve`.";

/** `status` is 0 when no answer came. */
class RequestError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new RequestError(UNREACHABLE);
}

// Half of an emoji, left by an editor or a paste, is not text that the server could store.
const wellFormed = (key, value) => (typeof value === "string" ? value.toWellFormed() : value);

async function send(method, path, body, signal) {
  const response = await fetch(`/app/${path}`, {
    method,
    signal,
    cache: "no-store",
    headers: { Authorization: `Bearer ${secret()}` },
    body: body instanceof ArrayBuffer ? body : JSON.stringify(body, wellFormed),
  }).catch(unreachable);
  if (response.ok) return response;
  const refusal = await response.json().catch(unreachable);
  throw new RequestError(refusal.error.message, response.status);
}

export async function request(method, path, body, signal) {
  return (await send(method, path, body, signal)).json().catch(unreachable);
}

/** One JSON value a line, up to the one that holds `end`. WebKit cannot iterate over a body, hence the reader. */
export async function* events(path, signal) {
  const reader = (await send("GET", path, undefined, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new RequestError(UNREACHABLE);
    const lines = (partial + value).split("\n");
    partial = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      signal.throwIfAborted();
      yield event;
      if (event.end) return;
    }
  }
}
