// The ratios of analysis/compare.py. Nothing here chooses a setting: each file's `answers` come from Python's chooser.

const isRanked = (cell) => cell?.status === "ok" && !cell.kernelOnly && !cell.density;
const isSteady = (cell) => isRanked(cell) && !cell.warnings.some((name) => RULES.unsteady.includes(name));
const cardMs = (cell) => cell.rank || cell.gpu || cell.median;
const cardTflops = (cell) => (cell.tflops == null ? null : (cell.tflops * cell.median) / cardMs(cell));
const isTie = (a, b) => a.rank && b?.rank && Math.abs(a.rank - b.rank) <= a.rank * a.rankError + b.rank * b.rankError;
const commonClock = (cells) => ["rank", "gpu", "median"].find((name) => cells.every((cell) => cell[name]));
const geometricMean = (ratios) => Math.exp(ratios.reduce((sum, ratio) => sum + Math.log(ratio), 0) / ratios.length);

function cellSpeedup(reference, cell) {
  if (reference?.status !== "ok" || cell?.status !== "ok" || reference.kernelOnly !== cell.kernelOnly) return null;
  const clock = commonClock([reference, cell]);
  return reference[clock] / cell[clock];
}

// Each row's, picked by the clock that will compare them.
function fastestCells(rows, isAllowed) {
  const ranked = rows.map((row) => [...row.cells].filter(([key, cell]) => isAllowed(key) && isRanked(cell)).map(([, cell]) => cell));
  const clock = commonClock(ranked.flat());
  return ranked.map((cells) => cells.reduce((best, cell) => (cell[clock] < best[clock] ? cell : best), cells[0]));
}

// The ratios by the reference's model. `pick` takes the two cells to compare from two rows.
function speedupsByModel(reference, run, pick) {
  const ratios = new Map();
  for (const row of run.rows) {
    const before = reference.byKey.get(row.key);
    const ratio = before && cellSpeedup(...pick([before, row]));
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
  if (cell.density) {
    const kept = `${Math.round(100 * cell.density)}%`;
    return [`sparse, ${kept} kept`, `it keeps ${kept} of the blocks and can change the picture, so this time is never ranked`];
  }
  const warning = cell.warnings.find((name) => RULES.unsteady.includes(name));
  return warning ? [warning, RULES.warnings[warning]] : null;
}
