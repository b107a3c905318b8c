// The sections for those who want figures: ratios, charts, and the cells without a time.

const CARDS_IN_LOG_CHARTS = DASHES.length;
const PROBLEMS_SHOWN = 200;
const ratioText = (ratio) => (ratio < 1 ? `${formatFigure(1 / ratio)} times as slow` : `${formatFigure(ratio)} times as quick`);
const withUnit = (unit) => (value) => `${formatFigure(value)} ${unit}`;
const METRICS = new Map([
  ["time", ["The card's time for one attention call (shorter is better)", withUnit("ms"), cardMs]],
  ["tflops", ["TFLOPS of one attention call (longer is better)", withUnit("TFLOPS"), cardTflops]],
  ["speedup", ["Speed of attention alone, against the kernel named for each card", ratioText, gainInRow]],
  ["memory", ["Memory above the inputs", withUnit("MiB"), (cell) => cell.memory]],
]);

const hidden = { runs: new Set(), models: new Set(), kernels: new Set() };
const showsKernel = (key) => !hidden.kernels.has(key);
const shownRuns = () => runsByCard().filter((run) => !hidden.runs.has(run.name));
const modelsOf = (some) => [...new Set(some.flatMap((run) => [...run.models.keys()]))];
const shownModels = () => modelsOf(shownRuns()).filter((model) => !hidden.models.has(model));
let drawAllBars;
let kernelStyles = new Map();

function gainInRow(cell, row) {
  const baseline = row.cells.get(row.baseline);
  return isRanked(baseline) && isRanked(cell) ? cardMs(baseline) / cardMs(cell) : null;
}

function fillFilter(kind, options) {
  const boxes = options.map(([value]) => element("input", { type: "checkbox", value, checked: !hidden[kind].has(value) }));
  const apply = () => {
    hidden[kind] = new Set(boxes.filter((box) => !box.checked).map((box) => box.value));
    drawDetails();
  };
  const setAll = (checked) => () => {
    for (const box of boxes) box.checked = checked;
    apply();
  };
  byId(`filter-${kind}`).onchange = apply;
  byId(`filter-${kind}`).replaceChildren(
    element("button", { onclick: setAll(true) }, "All"),
    element("button", { onclick: setAll(false) }, "None"),
    ...options.map(([, text], index) => element("label", {}, boxes[index], ` ${text}`)));
}

function fillFilters() {
  const kernels = new Set(runs.flatMap((run) => run.rows.flatMap((row) => [...row.cells.keys()])));
  kernelStyles = new Map([...kernels].map((key, index) => [key, index]));
  fillFilter("runs", runsByCard().map((run) => [run.name, run.title]));
  fillFilter("models", modelsOf(runs).map((model) => [model, groupTitle(model)]));
  fillFilter("kernels", [...kernels].map((key) => [key, kernelTitle(key)]));
}

function heatCell(ratios, whyNone) {
  if (!ratios?.length) return element("td", {}, element("small", {}, whyNone()));
  const ratio = geometricMean(ratios);
  const about = (ratio < 0.97 ? "slower, " : "") + countOf(ratios.length, "row");
  const cell = element("td", {}, `${ratio.toFixed(2)}x`, element("small", {}, about));
  cell.style.background = `rgb(var(--${ratio > 1 ? "faster" : "slower"}) / ${Math.min(0.6, Math.abs(Math.log2(ratio)) / 5)})`;
  return cell;
}

function drawHeat() {
  const name = fillSelect("reference", shownRuns().map((run) => [run.name, run.title]));
  const kernels = [...kernelStyles.keys()].filter(showsKernel);
  const kernel = fillSelect("heat-kernel", [["", "each card's fastest"], ...kernels.map((key) => [key, kernelTitle(key)])]);
  const reference = runs.find((run) => run.name === name);
  const counts = ([key, cell]) => (kernel ? key === kernel && cell.status === "ok" : showsKernel(key) && isRanked(cell));
  const cellsOf = (row) => [...row.cells].filter(counts).map(([, cell]) => cell);
  const models = shownModels();
  const line = (run) => {
    const ratios = speedupsByModel(reference, run, cellsOf);
    const whyNone = (model) => () => {
      if (model && !reference.models.has(model)) return "the reference lacks it";
      const row = run.models.get(model)?.[0];
      const cell = row?.cells.get(kernel);
      return row?.skip ? "skipped" : (cell && cellProblem(cell)?.[0]) || (model && !row ? "not in this run" : "no common row");
    };
    const overall = heatCell(models.flatMap((model) => ratios.get(model) ?? []), whyNone());
    return element("tr", {}, element("th", { scope: "row" }, run.title), overall, ...models.map((model) => heatCell(ratios.get(model), whyNone(model))));
  };
  const head = headRow("Card", "All rows", ...models.map(groupTitle));
  const ours = shownRuns().filter((run) => !run.old);
  byId("heat-care").hidden = new Set(ours.map(hadShortLoad)).size < 2;
  byId("heat").replaceChildren(head, appendOnScroll(element("tbody", {}), byId("heat").parentNode, shownRuns(), line));
}

const shownCells = (row) => [...(row?.cells ?? [])].filter(([key]) => showsKernel(key));
const widthOf = (id) => Math.max(260, byId(id).parentNode.clientWidth - 16 - 2 * MARGIN);

// So that no other kernel is taken for it.
function absentDefault(run, row) {
  if (run.old) return "ComfyUI's default was not measured: the old tool's SDPA can be far slower.";
  if (row.cells.has(row.baseline) && showsKernel(row.baseline)) return "";
  return `ComfyUI's default, ${kernelTitle(row.baseline)}, ${row.cells.has(row.baseline) ? "is filtered out" : "was not measured"}.`;
}

function drawBars(key, label) {
  const metric = byId("metric").value;
  const [title, format, valueOf] = METRICS.get(metric);
  const charted = shownRuns().filter((run) => run.byKey.has(key));
  const groups = charted.map((run) => {
    const row = run.byKey.get(key);
    const bars = shownCells(row).map(([name, cell]) => {
      const value = cell.status === "ok" ? valueOf(cell, row) : null;
      const [note, detail] = cellProblem(cell) ?? (value == null ? ["not known"] : []);
      const ties = metric !== "memory" && name !== row.fastest && isTie(cell, row.cells.get(row.fastest));
      const mark = name === row.baseline && !run.old ? "(ComfyUI's default)" : "";
      return { name: kernelTitle(name), mark, style: kernelStyles.get(name), value, note, detail, remark: ties ? `(ties with ${kernelTitle(row.fastest)})` : "" };
    });
    const baseline = run.old ? "the old tool's SDPA, which is not ComfyUI's default" : `ComfyUI's default, ${kernelTitle(row.baseline)}`;
    return { name: metric === "speedup" ? `${run.title}, against ${baseline}` : run.title, note: row.skip || (row.cells.size ? absentDefault(run, row) : "not measured yet"), bars };
  });
  let drawn = 0;
  const draw = (count) => {
    if (count > drawn) byId("bars").replaceChildren(barChart(widthOf("bars"), `${title}: ${label}`, format, groups, (drawn = count), originOf(charted)));
  };
  drawAllBars = () => draw(groups.length);
  byId("bars").onscroll = () => isNearEnd(byId("bars")) && draw(Math.min(2 * drawn, groups.length));
  draw(CARDS_AT_ONCE);
}

function drawLogCharts(model, key, label) {
  const candidates = shownRuns().filter((run) => run.models.has(model));
  const limit = candidates.length > CARDS_IN_LOG_CHARTS ? ` The first ${CARDS_IN_LOG_CHARTS} runs; filter to choose others.` : "";
  const lines = new Map();
  const dots = [];
  const charted = candidates.slice(0, CARDS_IN_LOG_CHARTS);
  const defaults = new Set(charted.filter((run) => !run.old).flatMap((run) => run.models.get(model).map((row) => kernelTitle(row.baseline))));
  const usual = defaults.size ? `ComfyUI's default: ${[...defaults].join(" or ")}. ` : "";
  charted.forEach((run, cardIndex) => {
    const seriesOf = (kernel) => ({ kernel: kernelTitle(kernel), style: kernelStyles.get(kernel), card: run.title, cardIndex, points: [] });
    for (const row of [...run.models.get(model)].sort((a, b) => a.seq - b.seq)) {
      for (const [kernel, cell] of shownCells(row).filter(([, found]) => isRanked(found))) {
        // Only calls that differ in nothing but length lie on one line.
        const id = JSON.stringify([cardIndex, kernel, callKey({ ...row, seq: 1 })]);
        if (!lines.has(id)) lines.set(id, seriesOf(kernel));
        lines.get(id).points.push({ x: row.seq, y: cardMs(cell), hollow: !isSteady(cell) });
        const gain = gainInRow(cell, row);
        if (row.key === key && gain && cell.relL2 > 0) {
          dots.push({ ...seriesOf(kernel), points: [{ x: gain, y: cell.relL2 * 100, hollow: !isSteady(cell) }] });
        }
      }
    }
  });
  byId("scaling").replaceChildren(
    logChart(widthOf("scaling"), `Time of one attention call against tokens: ${groupTitle(model)}`, ["tokens", "ms"], [...lines.values()], true, `${usual}Hollow marks are noisy.${limit}`, originOf(charted)));
  byId("accuracy").replaceChildren(
    logChart(widthOf("accuracy"), `Accuracy against speed: ${label}`, ["speed of attention over ComfyUI's default; below 1 is slower", "relative error, %"], dots, false,
      `Lower right is better. Old files have no accuracy.${limit}`, originOf(charted)));
}

function drawCharts() {
  const model = fillSelect("model", shownModels().map((name) => [name, groupTitle(name)]));
  const labels = new Map(shownRuns().flatMap((run) => run.models.get(model) ?? []).map((row) => [row.key, row.label]));
  const key = fillSelect("row", [...labels].map(([rowKey, label]) => [rowKey, label.replace(`[${model}]`, "").trim() || label]));
  drawBars(key, labels.get(key) ?? "");
  drawLogCharts(model, key, labels.get(key) ?? "");
}

function problemRow({ texts, labels }) {
  const [first, ...others] = labels;
  const rows = others.length
    ? element("details", {}, element("summary", {}, `${first}, and ${others.length} more`), element("ul", {}, ...others.map((label) => element("li", {}, label))))
    : first;
  return element("tr", {}, element("th", { scope: "row" }, texts[0]), ...[texts[1], texts[2], texts[3], rows].map((cell) => element("td", {}, cell)));
}

function failuresButton(some) {
  const show = () => {
    for (const run of some) if (failuresOf(run).length) hidden.runs.delete(run.name);
    fillFilters();
    drawDetails();
    byId("problems").parentNode.focus();
  };
  return element("button", { className: "plain", onclick: show }, "Show them");
}

function drawProblems(limit = PROBLEMS_SHOWN) {
  const groups = new Map();
  const note = (run, row, kernel, [status, reason]) => {
    const id = `${run.name}\0${kernel}\0${status}\0${reason}`;
    if (!groups.has(id)) groups.set(id, { texts: [run.title, kernel, status, reason], labels: [] });
    groups.get(id).labels.push(row.label);
  };
  for (const run of shownRuns()) {
    run.troubledRows ??= run.rows.filter((row) => row.skip || ![...row.cells.values()].every(isSteady));
    for (const row of run.troubledRows.filter((one) => !hidden.models.has(one.model))) {
      if (row.skip) note(run, row, "all kernels", ["skipped", row.skip]);
      for (const [key, cell] of row.cells) if (!isSteady(cell) && showsKernel(key)) note(run, row, kernelTitle(key), cellProblem(cell));
    }
  }
  const isGrave = (group) => RULES.failed.includes(group.texts[2]);
  const lines = [...groups.values()].sort((a, b) => isGrave(b) - isGrave(a)).slice(0, limit).map(problemRow);
  const more = element("button", { onclick: () => drawProblems(Infinity) }, `Show ${groups.size - limit} more`);
  const unshown = runs.filter((run) => hidden.runs.has(run.name));
  const count = failureCount(unshown);
  const wide = (...children) => element("tr", {}, element("td", { colSpan: 5 }, ...children));
  byId("problems").replaceChildren(
    headRow("Card", "Kernel", "Status", "Reason", "Rows"),
    element("tbody", {},
      count ? wide(element("span", { className: "warn" }, `${countOf(count, "result")} failed in runs that are not shown. `), failuresButton(unshown)) : null,
      ...lines, groups.size > limit ? wide(more) : groups.size || count ? null : wide("None.")));
}

function drawDetails() {
  drawCharts(); // first: it measures the page, which is cheapest before the other sections change
  drawHeat();
  drawProblems();
}
