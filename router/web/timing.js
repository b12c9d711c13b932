// Where a reply's time went, and what was cached.

// Server-Timing's name, the label, and who does the work.
const STAGES = [
  ["plan", "Read and tokenize", "router"],
  ["preprocess", "Cut into tiles", "router"],
  ["tile_queue", "Wait for an encoder", "encoder"],
  ["encode", "Encode", "encoder"],
  ["worker_queue", "Wait for a worker", "worker"],
  ["prefill", "Prefill", "worker"],
  ["decode", "Decode", "worker"],
];

const duration = (ms) =>
  ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;

function readServerTiming(header) {
  const pairs = [...(header ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  return Object.fromEntries(pairs.map(([, name, ms]) => [name, Number(ms)]));
}

function summarize(times, usage) {
  const { cached_tokens: tokens, cached_tiles: tiles } = usage.prompt_tokens_details;
  const later = usage.completion_tokens - 1;
  const pace = later > 0 && times.decode >= 1 ? (1000 * later) / times.decode : 0;
  return [
    `first token in ${duration(times.first_token ?? 0)}`,
    count(usage.completion_tokens, "token") + (pace ? ` at ${pace.toFixed(1)}/s` : ""),
    `${number(tokens)} of ${count(usage.prompt_tokens, "prompt token")} cached`,
    tiles && `${count(tiles, "tile")} from the embedding cache`,
  ].filter(Boolean).join(" · ");
}

function stageRow(label, owner, ms, whole) {
  const bar = element("div", `bar ${owner}`);
  bar.style.width = `${Math.min(100, (100 * ms) / whole)}%`;
  const time = element("td", "duration", duration(ms));
  return element("tr", "", element("th", "", label), time, element("td", "", bar));
}

// A stream's header leaves with its first token, so only the page can time the rest.
function timingOf(header, decodeMs, usage) {
  const times = { ...readServerTiming(header), decode: decodeMs };
  const whole = (times.first_token ?? 0) + decodeMs;
  const rows = STAGES.filter(([name]) => times[name] > 0).map(([name, label, owner]) =>
    stageRow(label, owner, times[name], whole));
  const table = element("table", "", ...rows);
  table.title = "Stages overlap, so their times do not add up.";
  const timing = element("details", "timing", element("summary", "", summarize(times, usage)), table);
  timing.open = true;
  return timing;
}
