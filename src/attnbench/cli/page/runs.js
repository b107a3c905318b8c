// The runs on the page, the cards that they belong to, and their names in words.

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("runs").textContent).map(unpackRun);
let cards = [];

const SETS_OF_ROWS = new Map([["stress", "Stress inputs"], ["kernels", "Test shapes for kernel authors"], ["custom", "Own shapes"], ["other", "Other shapes"]]);
const groupTitle = (group) => SETS_OF_ROWS.get(group) ?? group;
const kernelTitle = (key) => (Object.hasOwn(RULES.kernels, key) ? RULES.kernels[key] : String(key));
const countOf = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const scoreOf = (run) => (isNumber(run.answers?.score?.tflops) ? run.answers.score : null);

// Lasting load came with the release that first saved `raced`.
const hadShortLoad = (run) => !run.old && run.env.device !== "cpu" && run.method.raced == null;

function kindOf(run) {
  const groups = [...run.models.keys()];
  if (groups.every((group) => SETS_OF_ROWS.has(group))) return groups.map(groupTitle).join(" and ").toLowerCase();
  if (run.rows.some((row) => row.calls && !row.for_answers)) return "models' own calls";
  return run.rows.length >= RULES.standardRows ? "standard run" : "part of the standard run";
}

function comfyuiOf({ method }) {
  if (method.comfyui_version) return `ComfyUI ${method.comfyui_version}`;
  return method.comfyui === "v0.19" ? "an older ComfyUI" : "a current ComfyUI";
}

// What sets a run apart, the weightiest first.
function conditionsOf(run) {
  const { env, method } = run;
  const kernels = new Set(run.rows.flatMap((row) => [...row.cells.keys()]));
  return [
    kindOf(run),
    run.old ? "by the old tool, unchecked" : `for ${comfyuiOf(run)}`,
    !run.complete && "unfinished",
    hadShortLoad(run) && "timed under a short load",
    run.rows.some((row) => row.backward) && "with the backward pass",
    method.iters && `${method.iters} samples each`,
    method.max_vram_gib && `held to ${method.max_vram_gib} GiB`,
    countOf(kernels.size, "kernel"),
    env.platform && String(env.platform).split("-")[0],
    env.torch && `torch ${env.torch}`,
    /^\d/.test(env.sageattention) && `SageAttention ${env.sageattention}`,
    method.date,
  ].filter(Boolean).map(String);
}

// The user's own runs speak for their card, and no others do. Without those, Python's order holds.
function groupByCard() {
  const found = new Map();
  for (const run of [...runs].sort((a, b) => a.standing - b.standing)) {
    if (!found.has(run.card)) found.set(run.card, { id: run.card, name: run.card.replace(/NVIDIA |GeForce /g, ""), runs: [] });
    found.get(run.card).runs.push(run);
  }
  cards = [...found.values()];
  for (const card of cards) {
    card.isOwn = card.runs[0].isOwn;
    card.speakers = card.runs.filter((run) => Boolean(run.isOwn) === Boolean(card.isOwn));
    card.score = card.speakers.map(scoreOf).find(Boolean);
    for (const run of card.runs) {
      run.conditions ??= conditionsOf(run);
      run.speaksForCard = run === card.runs.find((other) => !other.isOwn);
      const marks = run === card.runs[0] && !run.isOwn ? [] : [run.isOwn ? "yours" : run.conditions[0], run.name];
      marks.push(...[run.old && "unchecked", !run.complete && "unfinished"].filter(Boolean));
      run.title = card.name + (marks.length ? ` (${marks.join(", ")})` : "");
    }
  }
  cards.sort((a, b) => (b.score?.tflops ?? 0) - (a.score?.tflops ?? 0));
  cards.forEach((card, index) => (card.rank = card.score ? index + 1 : null));
  cards = [...cards.filter((card) => card.isOwn), ...cards.filter((card) => !card.isOwn)];
}

const runsByCard = () => cards.flatMap((card) => card.runs);

// [{ key, status, count, isUsual, models }] for the kernels that were at fault. A stress input is not a usual one.
// `models` holds the model of each popular model's own call, and null for any other row.
function failuresOf(run) {
  if (run.failures) return run.failures;
  const found = new Map();
  for (const row of run.rows) {
    for (const [key, { status }] of row.cells) {
      if (!RULES.failed.includes(status)) continue;
      const id = `${key} ${status}`;
      if (!found.has(id)) found.set(id, { key, status, count: 0, isUsual: false, models: new Set() });
      found.get(id).count++;
      found.get(id).models.add(row.for_answers ? row.model : null);
      found.get(id).isUsual ||= (row.inputs ?? "normal") === "normal";
    }
  }
  return (run.failures = [...found.values()]);
}

const failureCount = (some) => some.flatMap(failuresOf).reduce((sum, { count }) => sum + count, 0);
const isGiven = (answer) => ["use_node", "use_setting", "keep_default", "too_large"].includes(answer?.verdict);

// From the first of its runs that can answer, unless that would recommend what an earlier one saw fail.
function answerFor(card, model) {
  const found = [];
  const failed = new Set();
  for (const run of card.speakers) {
    const answer = run.answers?.models.find(({ group }) => group === model);
    if (answer && !failed.has(answer.backend) && !failed.has(answer.with_node?.backend)) found.push({ run, answer });
    for (const { key, isUsual } of failuresOf(run)) if (isUsual) failed.add(key);
  }
  return found.find(({ answer }) => isGiven(answer)) ?? found[0] ?? {};
}

function originOf(some) {
  if (!some.some((run) => run.old)) return "Measured and checked by attnbench.";
  const old = "the old tool, SageAttention-Benchmark-Viewer, which does not check that a kernel's output is right.";
  return some.every((run) => run.old) ? `Unchecked: measured by ${old}` : `Runs marked unchecked are from ${old} attnbench measured and checked the others.`;
}

// The catalogue's models, then any captured ones. Bare shapes are no model.
function modelsWithAnswers() {
  const groups = new Set();
  for (const run of runs) {
    for (const answer of run.answers?.models ?? []) if (answer.model || run.models.get(answer.group)?.[0].calls) groups.add(answer.group);
  }
  return [...RULES.models.filter((name) => groups.delete(name)), ...groups];
}

// Text from a file only ever becomes a text node.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null));
  return node;
}

const headRow = (...texts) => element("thead", {}, element("tr", {}, ...texts.map((text) => element("th", { scope: "col" }, text))));

function fillSelect(id, options, chosen = byId(id).value) {
  byId(id).replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
  return byId(id).value;
}

const CARDS_AT_ONCE = 24;
const isNearEnd = (node) => node.scrollTop + 2 * node.clientHeight > node.scrollHeight;

// With hundreds of cards, only those scrolled to are drawn.
function appendOnScroll(list, scroller, items, make) {
  let drawn = 0;
  const more = () => list.append(...items.slice(drawn, (drawn += CARDS_AT_ONCE)).map(make));
  scroller.onscroll = () => isNearEnd(scroller) && more();
  more();
  return list;
}
