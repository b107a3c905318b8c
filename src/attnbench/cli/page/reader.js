// Reads result files as results/reader.py and results/legacy.py do, from the same tables.

const RULES = JSON.parse(document.getElementById("rules").textContent);
const DIMENSIONS = ["batch", "heads", "seq", "head_dim"];
const NOT_A_RESULT = "not a result file. Give the .json file that a run wrote, such as 4090-24.json.";

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const isNumber = (value) => typeof value === "number" && Math.abs(value) < 1e30;

function unpackCell([key, status, ...rest]) {
  if (status !== "ok") return [key, { status, error: rest[0], warnings: [] }];
  const [median, gpu, rank, rankError, tflops, memory, relL2, warnings, kernelOnly, density] = rest;
  return [key, { status, median, gpu, rank, rankError, tflops, memory, relL2, warnings, kernelOnly: Boolean(kernelOnly), density }];
}

function dtypeName(row) {
  const name = String(row.dtype ?? "fp16").trim().toLowerCase().replace(/^torch\./, "");
  return Object.hasOwn(RULES.dtypeNames, name) ? RULES.dtypeNames[name] : name;
}

function callKey(row) {
  const asQuery = { kv_len: row.seq, kv_heads: row.heads, v_dim: row.head_dim };
  const optional = Object.entries(RULES.callDefaults).map(([name, usual]) =>
    row[name] === undefined || row[name] === asQuery[name] ? usual : row[name]);
  return JSON.stringify([DIMENSIONS.map((name) => row[name]), dtypeName(row), optional]);
}

function cardTitle({ gpu, vram_gb: size }) {
  const name = String(gpu || "unknown card");
  const isInName = [...name.matchAll(/(\d+) ?GB/g)].some(([, digits]) => digits === String(size));
  return size && !isInName ? `${name} ${size} GB` : name;
}

function unpackRun(packed) {
  const repeats = new Map();
  const models = new Map();
  const rows = packed.rows.map((source, index) => {
    const call = callKey(source);
    repeats.set(call, (repeats.get(call) ?? 0) + 1);
    const label = source.label || `[custom] ${DIMENSIONS.map((name) => source[name]).join("x")} ${dtypeName(source)}`;
    const row = {
      ...source, label,
      key: `${call}#${repeats.get(call)}`,
      model: label.match(/^\s*\[([^\]]+)\]/)?.[1] ?? "other",
      cells: new Map(source.cells.map(unpackCell)),
      fastest: packed.answers?.fastest[index],
    };
    if (!models.has(row.model)) models.set(row.model, []);
    models.get(row.model).push(row);
    return row;
  });
  return { ...packed, card: cardTitle(packed.env), rows, models, byKey: new Map(rows.map((row) => [row.key, row])) };
}

// Equal for two copies of one run, whatever their names and encodings.
const fingerprintOf = (run) => JSON.stringify(run.rows.map((row) => [row.key, [...row.cells].map(([key, cell]) => [key, cell.status, cell.median])]));

function decodeText(buffer) {
  const [first, second] = new Uint8Array(buffer);
  const little = (first === 0xff && second === 0xfe) || (first && second === 0);
  const big = (first === 0xfe && second === 0xff) || (first === 0 && second);
  return new TextDecoder(little ? "utf-16le" : big ? "utf-16be" : "utf-8").decode(buffer);
}

function nestedTooDeep(text) {
  let depth = 0;
  let inString = false;
  for (let i = 0; i < text.length; i++) {
    const character = text[i];
    if (character === '"') inString = !inString;
    else if (inString) i += character === "\\" ? 1 : 0;
    else if (character === "]" || character === "}") depth--;
    else if ((character === "[" || character === "{") && ++depth > RULES.maxNesting) return true;
  }
  return false;
}

function marketedSize(mib) {
  const size = RULES.marketedSizes.find((candidate) => candidate * 1024 + 32 >= mib);
  return size && mib / 1024 >= 0.89 * size ? size : Math.max(1, Math.ceil(mib / 1024 - 0.05));
}

function upgradeOldEnv(env) {
  const reported = env.vram_gb;
  if (!isNumber(reported) || reported <= 0 || reported >= 1e6) return env;
  let size = marketedSize(Math.floor(((reported - 0.05) * 1e9) / 2 ** 20));
  if (!("flash_sdpa" in env) && ("compute_cap" in env || Number.isInteger(reported))) {
    const sizes = RULES.oldCardSizes.find(([pattern]) => new RegExp(pattern).test(env.gpu))?.[1] ?? [];
    const fitting = sizes.filter((gb) => [0.92, 1].some((share) => 2 ** Math.round(Math.log2(gb * share)) === reported));
    size = fitting.length === 1 ? fitting[0] : reported;
  }
  return size === reported ? env : { ...env, vram_gb: size, vram_gb_reported: reported };
}

function upgradeOldCell(key, cell) {
  const error = cell.error || cell.skip;
  if (!error && "median_ms" in cell) return { ...cell, status: "ok", kernel_only: key === "sa3" };
  const text = String(error || "the old tool saved no time");
  return { status: RULES.oldErrorStatuses.find(([pattern]) => new RegExp(pattern).test(text))?.[1] ?? "crashed", error: text };
}

function packCell(key, cell) {
  if (!RULES.statuses.includes(cell.status)) throw new Error(`${key}: its status is not known`);
  if (cell.status !== "ok") return [key, cell.status, String(cell.error ?? "")];
  for (const name of RULES.times) {
    const isTime = isNumber(cell[name]) && cell[name] >= RULES.timeRange[0] && cell[name] <= RULES.timeRange[1];
    if (!isTime && (cell[name] != null || name === "median_ms")) throw new Error(`${key}: ${name} is not a time above zero`);
  }
  for (const name of RULES.figures) {
    if (cell[name] != null && !(isNumber(cell[name]) && cell[name] >= 0)) throw new Error(`${key}: ${name} is not a number of zero or more`);
  }
  const warnings = cell.warnings === undefined ? [] : cell.warnings;
  if (!Array.isArray(warnings) || warnings.some((name) => typeof name !== "string")) {
    throw new Error(`${key}: warnings is not a list of names`);
  }
  const figures = [cell.median_ms, cell.gpu_ms, cell.rank_ms, cell.rank_error, cell.tflops, cell.extra_vram_mib, cell.rel_l2];
  return [key, "ok", ...figures.map((figure) => figure ?? null), warnings, cell.kernel_only, cell.density];
}

function packRow(row, data, old) {
  for (const name of DIMENSIONS) {
    if (!Number.isInteger(row[name]) || row[name] < 1 || row[name] >= 2 ** 31) throw new Error(`${name} is not a size`);
  }
  if (!RULES.dtypes.includes(dtypeName(row))) throw new Error("its dtype is not known");
  if ([row.label, row.baseline].some((text) => text !== undefined && typeof text !== "string")) {
    throw new Error("its label or baseline is not text");
  }
  const isVersion1 = old && String(data.env?.sageattention).startsWith("1.");
  const order = Object.keys(data.backends ?? {});
  const hollow = order.find((key) => Object.hasOwn(row, key) && !isObject(row[key]));
  if (hollow) throw new Error(`${hollow}: it is not an object`);
  const position = ([key]) => (order.includes(key) ? order.indexOf(key) : order.length);
  const cells = Object.entries(row)
    .filter(([, value]) => isObject(value))
    .map(([key, cell]) => packCell(isVersion1 && key === "sa2" ? "sa1" : key, old ? upgradeOldCell(key, cell) : cell))
    .sort((a, b) => position(a) - position(b));
  const skip = String(row.skip || (old && !cells.length ? "the old tool saved nothing for this row" : ""));
  return { ...row, baseline: (!old && row.baseline) || "sdpa", skip, cells: skip ? [] : cells };
}

function parseResult(text) {
  if (nestedTooDeep(text)) throw new Error(`nested deeper than the limit of ${RULES.maxNesting} levels.`);
  let data;
  try {
    data = JSON.parse(text);
  } catch {
    throw new Error(/^\s*\{/.test(text) ? "not valid JSON. It may be truncated; get a whole copy." : NOT_A_RESULT);
  }
  if (Number.isInteger(data?.format) && data.format > RULES.format) {
    throw new Error(`format ${data.format} is newer than this page reads. Make the page again with a newer attnbench.`);
  }
  if (!Array.isArray(data?.configs) || !data.configs.length || !data.configs.every(isObject) || (data.format ?? RULES.format) !== RULES.format) {
    throw new Error(NOT_A_RESULT);
  }
  if (data.configs.length > RULES.maxRows) throw new Error(`more than the limit of ${RULES.maxRows} rows.`);
  const sections = ["env", "backends", "method", "tool"].map((name) => (name in data ? data[name] : {}));
  if (!sections.every(isObject) || !Object.values(sections[1]).every(isObject)) throw new Error("damaged; get a fresh copy.");
  return data;
}

// Those that a finished run wrote into its file; null for any other file.
function savedAnswers({ answers }) {
  const isList = (value) => Array.isArray(value);
  const isWhole = isObject(answers) && [answers.caveats, answers.fastest, answers.models].every(isList)
    && answers.models.every((answer) => isObject(answer) && isList(answer.notes));
  return isWhole ? answers : null;
}

// Before 1.2 the chooser passed over a kernel with unsteady times, and knew nothing of Attention Auto.
function reviseEarlierAnswers({ answers, rows, complete }) {
  const remedy = "For today's answers, give the file to the script's report or advise command.";
  answers.caveats = [`Take care: an earlier attnbench worked out this file's answers. ${remedy}`,
    ...answers.caveats.filter((caveat) => !(complete && String(caveat).includes("is unfinished")))];
  const mayHaveWon = (row, chosen) => isRanked(chosen) && RULES.flagKernels.map((key) => row.cells.get(key))
    .some((cell) => isRanked(cell) && !isSteady(cell) && cardMs(cell) < cardMs(chosen));
  answers.models = answers.models.map((answer) => (rows.some((row) => mayHaveWon(row, row.cells.get(answer.backend)))
    ? { group: answer.group, model: answer.model, gain: "-", notes: ["Its saved answer is left out, since a quicker kernel had unsteady times"] }
    : answer));
}

async function readResultFile(file) {
  if (file.size > RULES.limitMib * 2 ** 20) throw new Error(`larger than the limit of ${RULES.limitMib} MiB.`);
  const data = parseResult(decodeText(await file.arrayBuffer()));
  const old = data.format == null;
  if (!old && !(typeof data.env?.gpu === "string" && data.env.vram_gb > 0)) throw new Error("its card or memory is damaged; get a fresh copy.");
  const rows = data.configs.map((row, index) => {
    try {
      return packRow(row, data, old);
    } catch (error) {
      throw new Error(`row ${index + 1}, ${error.message}. The file was edited or damaged; get a fresh copy.`);
    }
  });
  const backends = Object.entries(data.backends ?? {}).map(([key, state]) => [key, state.state, state.version, state.reason]);
  const env = old ? upgradeOldEnv(data.env ?? {}) : data.env ?? {};
  const run = unpackRun({ name: file.name, env, method: data.method ?? {}, backends, old, complete: old || Boolean(data.complete), answers: savedAnswers(data), rows });
  if (run.answers?.models.some((answer) => !("with_node" in answer))) reviseEarlierAnswers(run);
  return run;
}
