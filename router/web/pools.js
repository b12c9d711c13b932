// The model, the members and their queues, looked up again and again while the page is in view.

const WATCH_MS = 1000;
let refusedKey = null; // not tried again, since each refusal is a line in the server's log

function showMembers(id, members, unit, otherwise) {
  const items = members.map((member) => {
    const name = element("span", "", member.id);
    name.dataset.state = member.state;
    const doing = member.state === "gone" ? member.last_exit_reason : count(member.running, unit);
    const facts = [member.state, member.device, doing].filter(Boolean).join(" · ");
    return element("li", "", name, element("small", "", facts));
  });
  byId(id).replaceChildren(...(items.length ? items : [element("li", "", otherwise)]));
}

function showCluster(model, members) {
  const of = (role) => members.filter((member) => member.role === role);
  const takesPictures = model.input_modalities.includes("image");
  byId("model").textContent = model.id + (model.dummy_weights ? " (dummy weights)" : "");
  byId("attach").hidden = !takesPictures;
  showMembers("encoders", of("encoder"), "tile", takesPictures ? "None" : "The model reads text only");
  showMembers("workers", of("worker"), "request", "None");
}

async function lookAtCluster() {
  const key = byId("key").value;
  if (key === refusedKey) return;
  try {
    const models = await callForJson("v1/models");
    showCluster(models.data[0], (await callForJson("v1/cluster")).members);
    refusedKey = null;
  } catch (error) {
    if (error.status !== 401) throw error;
    refusedKey = key;
    byId("model").textContent = error.message;
    for (const id of ["encoders", "workers"]) showMembers(id, [], "", "Needs the API key");
  }
  byId("key").setAttribute("aria-invalid", refusedKey !== null);
}

async function lookAtMetrics() {
  const page = await (await fetch("metrics")).text();
  const pairs = [...page.matchAll(/^tessera_(\w+) (\S+)$/gm)];
  const m = Object.fromEntries(pairs.map(([, name, value]) => [name, Number(value)]));
  const share = (part, all) => (all ? `${Math.round((100 * part) / all)}%` : "–");
  const batches = m.encoder_batches_total;
  const shown = {
    "tiles-waiting": m.tile_queue_depth,
    "tiles-a-batch": batches ? (m.encoder_tiles_total / batches).toFixed(1) : "–",
    "embedding-hits": share(m.embedding_cache_hits_total, m.embedding_cache_queries_total),
    "requests-waiting": m.num_requests_waiting,
    "kv-used": share(m.kv_pages_used, m.kv_pages),
    "prefix-hits": share(m.prefix_cache_hits_total, m.prefix_cache_queries_total),
  };
  for (const [id, text] of Object.entries(shown)) byId(id).textContent = text ?? "–";
}

function showHealth({ status, reason }) {
  const text = reason ? `${status}: ${reason}` : status;
  // A screen reader speaks every change.
  if (byId("health").textContent !== text) byId("health").textContent = text;
  byId("health").dataset.state = status;
}

async function watch() {
  try {
    if (!document.hidden) {
      showHealth(await (await fetch("health")).json());
      await Promise.all([lookAtCluster(), lookAtMetrics()]);
    }
  } catch {
    showHealth({ status: "unreachable" });
  }
  setTimeout(watch, WATCH_MS);
}

watch();
