// The conversation.

const log = byId("log");
let conversation = []; // as the API takes it
let replying = null; // the AbortController of the reply that is coming
let followed = false; // a frame is on its way

// Before a change: keeps the log's end in view, unless the reader has scrolled away from it.
// Measuring lays the page out, so it is done once a frame and not for each token.
function follow() {
  if (followed) return;
  followed = true;
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  requestAnimationFrame(() => {
    followed = false;
    if (atEnd) log.scrollTop = log.scrollHeight;
  });
}

function showProblem(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

function setReplying(controller) {
  replying = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function requestFor(messages) {
  const given = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));
  const system = byId("system").value.trim();
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: given("temperature"),
    max_completion_tokens: given("max-tokens"),
    reasoning_effort: byId("reasoning").value || undefined,
    stream: true,
    stream_options: { include_usage: true },
  };
}

class Reply {
  thoughts = element("p");
  reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), this.thoughts);
  text = element("p", "text");
  article = element("article", "assistant", this.reasoning, this.text);

  constructor() {
    this.reasoning.hidden = this.reasoning.open = true;
    this.article.setAttribute("aria-busy", true);
  }

  add({ delta, finish_reason: finish }) {
    if (delta.reasoning) {
      this.reasoning.hidden = false;
      this.thoughts.append(delta.reasoning);
    }
    if (delta.content) this.text.append(delta.content);
    if (finish === "length") this.note("note", "The reply reached its length limit.");
  }

  note(className, text) {
    this.article.append(element("p", className, text));
  }

  async read(response, signal) {
    const began = performance.now();
    for await (const { choices, usage } of eventsOf(response)) {
      signal.throwIfAborted();
      follow();
      if (choices.length) {
        this.add(choices[0]);
      } else {
        log.querySelectorAll(".timing").forEach((older) => (older.open = false));
        const header = response.headers.get("Server-Timing");
        this.article.append(timingOf(header, performance.now() - began, usage));
      }
    }
  }

  get message() {
    const reasoning = this.thoughts.textContent || undefined;
    return { role: "assistant", content: this.text.textContent, reasoning };
  }
}

async function questionOf(text, pictures) {
  const parts = (await Promise.all(pictures.map(({ url }) => url))).map(imagePart);
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: pictures.length ? parts : text };
}

// A turn that got no answer goes back to the composer, to be put right and sent again.
function takeBack(text, pictures, articles) {
  articles.forEach((article) => article.remove());
  byId("text").value = [text, byId("text").value].filter(Boolean).join("\n");
  showAttached([...pictures, ...attached]);
}

async function send() {
  const text = byId("text").value.trim();
  if (replying || (!text && !attached.length)) return;
  const pictures = takeAttached();
  const figures = element("div", "pictures", ...pictures.map(({ figure }) => figure));
  const asked = element("article", "user", figures, element("p", "text", text));
  const reply = new Reply();
  const turns = conversation; // New chat replaces it
  byId("text").value = "";
  showProblem("");
  setReplying(new AbortController());
  log.append(asked, reply.article);
  log.scrollTop = log.scrollHeight;

  const question = await questionOf(text, pictures);
  let response;
  try {
    response = await call("v1/chat/completions", requestFor([...turns, question]), replying.signal);
    await reply.read(response, replying.signal);
  } catch (error) {
    const problem = replying.signal.aborted ? "" : explain(error);
    if (response) {
      follow();
      reply.note(problem ? "problem" : "note", problem || "Stopped.");
    } else if (turns === conversation) {
      takeBack(text, pictures, [asked, reply.article]);
      showProblem(problem);
    }
  }
  reply.article.normalize();
  if (response) turns.push(question, reply.message);
  reply.article.removeAttribute("aria-busy");
  setReplying(null);
}

byId("send").onclick = send;
byId("stop").onclick = () => replying.abort();
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
byId("clear").onclick = () => {
  replying?.abort();
  conversation = [];
  log.querySelectorAll("article").forEach((article) => article.remove());
  showProblem("");
  byId("text").focus();
};
