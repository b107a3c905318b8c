// The rankings and ratios of analysis/runs.py and analysis/compare.py. `shows` says which kernels count.

const isRanked = (cell) => cell?.status === "ok" && !cell.kernelOnly;
const isSteady = (cell) => isRanked(cell) && !cell.warnings.some((name) => RULES.unsteady.includes(name));
const paidMs = (cell) => cell.queued || cell.median;
const geometricMean = (ratios) => Math.exp(ratios.reduce((sum, ratio) => sum + Math.log(ratio), 0) / ratios.length);

function steadyGain(rows, oldKey, newKey) {
  const times = [];
  for (const row of rows) {
    const before = row.cells.get(oldKey ?? row.baseline);
    const after = row.cells.get(newKey);
    if (isSteady(before) && isSteady(after)) times.push([row.calls, paidMs(before), paidMs(after)]);
  }
  if (!times.length) return { gain: null, rows: 0 };
  const total = (side) => times.reduce((sum, time) => sum + time[0] * time[side], 0);
  const gain = times.every(([calls]) => calls) ? total(1) / total(2) : geometricMean(times.map(([, old, now]) => old / now));
  return { gain, rows: times.length };
}

function bestKernel(rows, shows) {
  const keys = new Set(rows.map((row) => row.baseline));
  for (const row of rows) for (const key of row.cells.keys()) keys.add(key);
  let champion = null;
  for (const key of keys) {
    const cells = rows.map((row) => row.cells.get(key));
    if (!shows(key) || cells.some((cell) => RULES.failed.includes(cell?.status)) || !cells.some(isSteady)) continue;
    if (champion === null || steadyGain(rows, champion, key).gain > RULES.clearLead) champion = key;
  }
  return champion === null ? null : { backend: champion, ...steadyGain(rows, null, champion) };
}

function bestCell(row, shows) {
  let best;
  for (const [key, cell] of row.cells) {
    if (!shows(key) || !isSteady(cell)) continue;
    if (!best || (cell.gpu || cell.median) < (best.gpu || best.median)) best = cell;
  }
  return best;
}

function cellSpeedup(reference, cell) {
  if (reference?.status !== "ok" || cell?.status !== "ok" || reference.kernelOnly !== cell.kernelOnly) return null;
  return reference.gpu && cell.gpu ? reference.gpu / cell.gpu : reference.median / cell.median;
}

// The ratios by the reference's model. `pick` takes the cell to compare from a row.
function speedupsByModel(reference, run, pick) {
  const ratios = new Map();
  for (const row of run.rows) {
    const before = reference.byKey.get(row.key);
    const ratio = before && cellSpeedup(pick(before), pick(row));
    if (!ratio) continue;
    if (!ratios.has(before.model)) ratios.set(before.model, []);
    ratios.get(before.model).push(ratio);
  }
  return ratios;
}

// [status, reason] for a cell that has no time, or one that must not be ranked.
function cellProblem(cell) {
  if (cell.status !== "ok") return [cell.status === "oom" ? "out of memory" : cell.status, cell.error];
  if (cell.kernelOnly) return ["kernel only", "the old tool left out quantisation, so this time is never ranked"];
  const warning = cell.warnings.find((name) => RULES.unsteady.includes(name));
  return warning ? [warning, RULES.warnings[warning]] : null;
}
