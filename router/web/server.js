// What every part of the page uses: its elements, and calls to the server. The scripts are joined
// into one module, in the order that web.c gives.

const byId = (id) => document.getElementById(id);

// A string among the children becomes text, never markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const number = (n) => n.toLocaleString("en");
const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

class Refusal extends Error {
  constructor(status, message) {
    super(status === 401 ? "This server needs a valid API key: enter it under Settings." : message);
    this.status = status;
  }
}

// Paths are relative, so that the page works behind a proxy that adds a prefix.
async function call(path, body, signal) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Refusal(401);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new Refusal(response.status, reply.error?.message ?? `HTTP status ${response.status}`);
}

const callForJson = async (path, body) => (await call(path, body)).json();

// Yields each event of a stream, and throws if the stream fails or breaks off.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// What fetch throws when nobody answers says nothing useful.
const explain = (error) =>
  error instanceof TypeError ? "The server cannot be reached." : error.message;
