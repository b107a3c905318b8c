// Unpacks the runs of the page, and files that are dropped on it. Python checks a file; this only sees that it is ours.
const RULES = JSON.parse(document.getElementById("rules").textContent);
const DIMENSIONS = ["batch", "heads", "seq", "head_dim"];
const NOT_A_RESULT = "not a result file. Give the .json file that a run wrote, such as 4090-24.json.";

const isNumber = (value) => typeof value === "number" && Math.abs(value) < 1e30;

function unpackCell([key, status, ...rest]) {
  if (status !== "ok") return [key, { status, error: rest[0], warnings: [] }];
  const [median, gpu, rank, rankError, tflops, memory, relL2, warnings, kernelOnly, density] = rest;
  return [key, { status, median, gpu, rank, rankError, tflops, memory, relL2, warnings, kernelOnly: Boolean(kernelOnly), density }];
}

function callKey(row) {
  const asQuery = { kv_len: row.seq, kv_heads: row.heads, v_dim: row.head_dim };
  const optional = Object.entries(RULES.callDefaults).map(([name, usual]) =>
    row[name] === undefined || row[name] === asQuery[name] ? usual : row[name]);
  return JSON.stringify([DIMENSIONS.map((name) => row[name]), row.dtype, optional]);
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
    const stored = String(source.label);
    const label = Object.hasOwn(RULES.rowRemarks, stored) ? `${stored} (${RULES.rowRemarks[stored]})` : stored;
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

function packCell(key, cell) {
  if (cell.status !== "ok") return [key, String(cell.status), String(cell.error ?? "")];
  const times = [cell.median_ms ?? 0, cell.gpu_ms, cell.rank_ms];
  if (!times.every((ms) => ms == null || (isNumber(ms) && ms > 0))) throw new TypeError("not a time");
  const figures = [...times, cell.rank_error, cell.tflops, cell.extra_vram_mib, cell.rel_l2];
  return [key, "ok", ...figures.map((figure) => (isNumber(figure) ? figure : null)), [...cell.warnings].map(String), false, cell.density];
}

function packRow(row, backendKeys) {
  const keys = [...new Set([...backendKeys, ...Object.keys(row)])].filter((key) => row[key]?.status);
  const cells = keys.map((key) => packCell(key, row[key]));
  return { ...row, skip: String(row.skip ?? ""), cells };
}

// Release 1.1 saved its answers as sentences without codes, and those sentences can no longer change.
function codesOfRelease11(answers) {
  const noteCode = (note) => (/^(Warning|Do not)/.test(note) ? "kernel_fails" : "");
  for (const answer of answers.models) {
    const unanswered = answer.gain === "-" ? "too_far" : "too_large";
    answer.verdict = !answer.backend ? unanswered : answer.title === "the default" ? "keep_default" : "use_setting";
    answer.note_codes = answer.notes.map(noteCode);
  }
  answers.caveat_codes = answers.caveats.map((caveat) => (String(caveat).includes("is unfinished") ? "unfinished" : ""));
}

// Its chooser passed over a kernel with unsteady times, called every run unfinished, and knew nothing of Attention Auto.
function reviseAnswersOfRelease11({ answers, rows, complete }) {
  codesOfRelease11(answers);
  const remedy = "For today's answers, give the file to the script's report or advise command.";
  answers.caveats = [`Take care: an earlier attnbench worked out this file's answers. ${remedy}`,
    ...answers.caveats.filter((_, place) => !(complete && answers.caveat_codes[place] === "unfinished"))];
  const mayHaveWon = (row, chosen) => isRanked(chosen) && RULES.flagKernels.map((key) => row.cells.get(key))
    .some((cell) => isRanked(cell) && !isSteady(cell) && cardMs(cell) < cardMs(chosen));
  const leftOut = { gain: "-", verdict: "too_far", notes: ["Its saved answer is left out, since a quicker kernel had unsteady times"] };
  answers.models = answers.models.map((answer) => (rows.some((row) => mayHaveWon(row, row.cells.get(answer.backend)))
    ? { group: answer.group, model: answer.model, ...leftOut }
    : answer));
}

function parseOurFile(text) {
  let data;
  try {
    data = JSON.parse(text);
  } catch {
    throw new Error(/^\s*\{/.test(text) ? "not valid JSON. It may be truncated; get a whole copy." : NOT_A_RESULT);
  }
  if (data?.format > RULES.format) throw new Error(`format ${data.format} is newer than this page reads. Make the page again with a newer attnbench.`);
  if (!data?.configs?.length) throw new Error(NOT_A_RESULT);
  if (data.format !== RULES.format) throw new Error("the old tool wrote it. To see it, give it to the script's report command.");
  if (data.configs.length > RULES.maxRows) throw new Error(`more than the limit of ${RULES.maxRows} rows.`);
  return data;
}

async function readResultFile(file) {
  if (file.size > RULES.limitMib * 2 ** 20) throw new Error(`larger than the limit of ${RULES.limitMib} MiB.`);
  const data = parseOurFile(decodeText(await file.arrayBuffer()));
  try {
    const backends = Object.entries(data.backends).map(([key, state]) => [key, state.state, state.version, state.reason]);
    const saved = data.answers;
    const models = saved?.models.map((answer) => ({ ...answer, notes: [...answer.notes] }));
    const answers = saved && { ...saved, models, caveats: [...saved.caveats], fastest: [...saved.fastest] };
    const rows = data.configs.map((row) => packRow(row, Object.keys(data.backends)));
    const run = unpackRun({ name: file.name, env: data.env, method: { ...data.method }, backends, complete: data.complete === true, answers, rows });
    if (answers && !answers.caveat_codes) reviseAnswersOfRelease11(run);
    return run;
  } catch {
    throw new Error("it was edited or damaged; get a fresh copy. The script's check command says where.");
  }
}
