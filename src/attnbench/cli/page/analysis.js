// The ratios of advice/compare.py. Nothing here chooses a setting: each file's `answers` come from Python's chooser.

const isRanked = (cell) => cell?.status === "ok" && !cell.kernelOnly && !cell.density;
const isSteady = (cell) => isRanked(cell) && !cell.warnings.some((name) => RULES.unsteady.includes(name));
const cardMs = (cell) => cell.rank || cell.gpu || cell.median;
const cardTflops = (cell) => (cell.tflops == null ? null : (cell.tflops * cell.median) / cardMs(cell));
const isTie = (a, b) => a.rank && b?.rank && Math.abs(a.rank - b.rank) <= a.rank * a.rankError + b.rank * b.rankError;
const commonClock = (cells) => ["rank", "gpu", "median"].find((name) => cells.every((cell) => cell[name]));
const geometricMean = (ratios) => Math.exp(ratios.reduce((sum, ratio) => sum + Math.log(ratio), 0) / ratios.length);

// The shortest times of two sets of cells, by a clock that all of them have.
function speedupOfShortest(...sides) {
  if (sides.some((cells) => !cells.length) || new Set(sides.flat().map((cell) => cell.kernelOnly)).size > 1) return null;
  const clock = commonClock(sides.flat());
  const [before, after] = sides.map((cells) => Math.min(...cells.map((cell) => cell[clock])));
  return before / after;
}

// The ratios by the reference's model. `cellsOf` gives the cells of a row that count.
function speedupsByModel(reference, run, cellsOf) {
  const ratios = new Map();
  for (const row of run.rows) {
    const before = reference.byKey.get(row.key);
    const ratio = before && speedupOfShortest(cellsOf(before), cellsOf(row));
    if (!ratio) continue;
    if (!ratios.has(before.model)) ratios.set(before.model, []);
    ratios.get(before.model).push(ratio);
  }
  return ratios;
}

// [status, reason] for a cell that has no time, or one that must not be ranked.
function cellProblem(cell) {
  if (cell.status === "skipped") return ["far behind", "not timed, since it was far behind on like rows; --backends all times it"];
  if (cell.status !== "ok") return [cell.status === "oom" ? "out of memory" : cell.status, cell.error];
  if (cell.kernelOnly) return ["kernel only", "the old tool left out quantisation, so this time is never ranked"];
  if (cell.density) {
    const kept = `${Math.round(100 * cell.density)}%`;
    return [`sparse, ${kept} kept`, `it keeps ${kept} of the blocks and can change the picture, so this time is never ranked`];
  }
  const warning = cell.warnings.find((name) => RULES.unsteady.includes(name));
  return warning ? [warning, RULES.warnings[warning]] : null;
}
