// The first screen: the answer for one card and model, and the cards by their score.

const FIRST_MODEL = "Wan2.2";
const ABSENT_CARD = "not here";
const FAILURE_WORDS = { wrong: "was wrong", crashed: "crashed", timeout: "hung" };
const HOW_TO_GET_ANSWERS = "holds times only. To learn what to set, give it to the script's report or advise command.";

const paragraph = (className, ...children) => element("p", { className }, ...children);
const keepsDefault = (answer) => answer?.verdict === "keep_default";
const settingCode = (answer) => (answer?.backend && !keepsDefault(answer) ? element("code", {}, String(answer.how)) : null);
const choiceOf = (answer) => (answer?.backend ? capitalised(String(answer.title)) : answer ? "No answer" : "Times only");
const sentencesAt = (run, places) => (Array.isArray(places) ? places : [])
  .map((place) => ({ text: String(run.answers.sentences?.[place] ?? ""), code: String(run.answers.sentence_codes?.[place]) }));

function headlineOf(answer) {
  if (answer?.verdict === "use_node") return `Use the node ${answer.title}`;
  if (answer?.verdict === "use_setting") return `Use ${answer.title}`;
  if (answer?.verdict === "too_large") return "This is too large for this card";
  return keepsDefault(answer) ? "Keep ComfyUI's default" : "No answer for this model on this card";
}

// A step for one launcher begins with that launcher's name.
function stepItem({ text, code }) {
  const leadLength = code.startsWith("flag_") ? text.indexOf(":") + 1 : 0;
  return element("li", {}, element("b", {}, text.slice(0, leadLength)),
    ...text.slice(leadLength).split(/(--[\w-]+)/).map((part, index) => (index % 2 ? element("code", {}, part) : part)));
}

function answerParts(run, answer, failures) {
  const steps = sentencesAt(run, answer.steps);
  const details = [...sentencesAt(run, answer.details).map(({ text }) => text), ...(Array.isArray(run.answers.notes) ? run.answers.notes : [])];
  const how = answer.interpolated ? "Worked out from other sizes in" : "Measured in";
  return [
    answer.backend && !keepsDefault(answer) ? paragraph("gain", capitalised(String(answer.gain))) : null,
    ...answer.notes.map((note, place) => paragraph(RULES.warningNotes.includes(answer.note_codes?.[place]) ? "warn" : "", capitalised(String(note).replace(/\.?$/, ".")))),
    settingCode(answer) && !answer.with_node ? paragraph("setting", settingCode(answer)) : null,
    ...failures,
    steps.length ? element("ul", { className: "steps" }, ...steps.map(stepItem)) : null,
    element("details", {},
      element("summary", {}, answer.workload ? `For ${answer.workload}` : "Where this comes from"),
      paragraph("faint", `${how} ${run.name}: ${run.conditions.join(", ")}.`),
      ...details.map((text) => paragraph("faint", String(text)))),
  ];
}

// Those of the runs that speak for the card are named. Other runs' are counted, since they may be of other builds.
// A fault on one model's own calls alone is named for that model alone.
function failureParts(card, run, model) {
  const concerning = (one) => failuresOf(one).filter(({ models }) => models.size > 1 || models.has(null) || models.has(model));
  const named = card.isOwn ? card.speakers : [run ?? card.runs[0]];
  const others = card.isOwn ? 0 : failureCount(card.runs.filter((one) => !named.includes(one)));
  const words = ({ key, status, count }) => `${kernelTitle(key)} ${FAILURE_WORDS[status]} on ${countOf(count, "row")}`;
  return [
    ...named.filter((one) => concerning(one).length).map((one) => paragraph("warn", `In ${one.name}, ${concerning(one).map(words).join("; ")}.`)),
    others ? paragraph("faint", `${countOf(others, "result")} failed in this card's other runs. `, failuresButton(card.runs)) : null,
  ];
}

function cardAnswerParts(card, model) {
  const { run, answer } = answerFor(card, model);
  const mute = card.speakers.filter((one) => !one.answers);
  const whyNone = mute.length < card.speakers.length ? "None of its runs can answer for this model. Run the script's advise command on that card. " : "";
  const failures = failureParts(card, run, model);
  const toFigures = element("button", { className: "plain", onclick: () => byId("figures").scrollIntoView() }, "Compare its times");
  return [
    ...mute.map((one) => paragraph("warn", `${one.name} ${HOW_TO_GET_ANSWERS}`)),
    ...(run ?? card.runs[0]).answers?.caveats.map((caveat) => paragraph("warn", String(caveat))) ?? [],
    element("h3", {}, headlineOf(answer)),
    ...(answer ? answerParts(run, answer, failures) : [...failures, paragraph("faint", whyNone, toFigures)]),
  ];
}

function measuringParts(isAbsent) {
  const script = (name) => (RULES.scripts[name] ? element("a", { href: RULES.scripts[name], download: name }, name) : name);
  const command = (text) => paragraph("setting", element("code", {}, text));
  const source = Object.keys(RULES.scripts).length ? "" : " from the attnbench repository";
  return [
    element("h3", {}, isAbsent ? "Measure your card" : "Choose your card"),
    paragraph("", `An answer does not carry over from one card to another. ${isAbsent ? "To get" : "If yours is not listed, get"} your own:`),
    element("ul", { className: "steps" },
      element("li", {}, "Download ", script("bench_windows.py"), " or ", script("bench_linux.py"), `${source}. It installs nothing.`),
      element("li", {}, element("b", {}, "ComfyUI portable:"), " put it beside the folder python_embeded, and type there",
        command(".\\python_embeded\\python.exe -s bench_windows.py")),
      element("li", {}, element("b", {}, "Otherwise,"), " with the Python that ComfyUI uses", command("python3 bench_linux.py")),
      element("li", {}, "It prints what to set. Drop the file that it writes on this page, to compare. Nothing is uploaded.")),
  ];
}

function runItem(run) {
  const facts = element("dl", {});
  const asText = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));
  const backends = run.backends.map(([key, ...about]) => [kernelTitle(key), about.filter(Boolean).map(asText).join(", ")]);
  const ontoggle = () => facts.replaceChildren(...[["file", run.name], ...Object.entries(run.env), ...backends]
    .filter(([, value]) => value !== null)
    .flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, asText(value))]));
  const score = scoreOf(run) ? `. Score ${formatFigure(scoreOf(run).tflops)}` : "";
  const text = `${run.isOwn ? `Your file ${run.name}: ${run.conditions.join(", ")}` : capitalised(run.conditions.join(", "))}${score}.`;
  return element("li", {}, element("details", { ontoggle }, element("summary", {}, text), facts));
}

function scoreCell(score, best) {
  if (!score) return element("div", { className: "score" }, element("small", {}, "No score"));
  const bar = (tflops, className) => {
    const node = element("i", { className });
    node.style.width = `${(100 * tflops) / best}%`;
    return node;
  };
  const hasDefault = isNumber(score.default_tflops);
  return element("div", { className: "score" },
    element("b", {}, formatFigure(score.tflops)), element("small", {}, ` with ${kernelTitle(score.kernel)}`),
    element("span", { className: "bar" }, bar(score.tflops, "best"), hasDefault ? bar(score.default_tflops, "usual") : null),
    element("small", {}, (hasDefault ? `ComfyUI's default: ${formatFigure(score.default_tflops)}` : "") + (score.is_steady === false ? " (unsteady times)" : "")));
}

function cardRow(card, model, best) {
  const { run, answer } = answerFor(card, model);
  const choose = () => {
    byId("my-card").value = card.id;
    drawChoice();
    byId("answer").scrollIntoView({ block: "nearest" });
  };
  const list = element("ul", { className: "runs" });
  const ontoggle = () => list.replaceChildren(...card.runs.map(runItem));
  const failures = failureCount(card.runs);
  const line = element("tr", {},
    element("td", { className: "rank" }, String(card.rank ?? "")),
    element("th", { scope: "row" }, element("button", { className: "plain", onclick: choose }, card.name), card.isOwn ? element("mark", {}, "yours") : null),
    element("td", {}, scoreCell(card.score, best)),
    element("td", { className: "use" }, element("b", {}, choiceOf(answer)),
      settingCode(answer),
      isGiven(answer) && !keepsDefault(answer) ? element("small", {}, String(answer.gain)) : null,
      run?.answers.caveats.length ? element("small", { className: "warn" }, "Take care: choose this card to read why") : null));
  const beneath = element("details", { ontoggle }, element("summary", {}, `${countOf(card.runs.length, "run")}: ${card.runs[0].conditions.slice(0, 2).join(", ")}${card.runs.length > 1 ? ", and others" : ""}`,
    failures ? element("span", { className: "warn" }, `; ${countOf(failures, "failed result")}`) : null), list);
  const body = element("tbody", { className: "card" }, line, element("tr", {}, element("td", {}), element("td", { colSpan: 3 }, beneath)));
  body.dataset.card = card.id;
  return body;
}

function drawRanking() {
  const model = byId("my-model").value;
  const best = Math.max(...cards.map((card) => card.score?.tflops ?? 0));
  byId("ranking").replaceChildren(headRow("#", "Card", "Score (TFLOPS)", model ? `For ${model}, use` : "Use"));
  appendOnScroll(byId("ranking"), byId("ranking").parentNode, cards, (card) => cardRow(card, model, best));
}

function drawEveryModel(card) {
  const models = [...byId("my-model").options].map(({ value }) => value);
  const given = card ? models.map((model) => ({ model, ...answerFor(card, model) })).filter(({ answer }) => isGiven(answer)) : [];
  const lines = given.map(({ model, run, answer }) => {
    const care = run.answers.caveats.length ? element("small", { className: "warn" }, " Take care: choose this model to read why") : null;
    return element("tr", {}, element("th", { scope: "row" }, model), element("td", {}, `${choiceOf(answer)} `, settingCode(answer)),
      element("td", {}, String(answer.gain), care));
  });
  const others = models.length - given.length;
  if (others && lines.length) lines.push(element("tr", {}, element("td", { colSpan: 3, className: "faint" }, `For ${countOf(others, "other model")}, run advise on that card.`)));
  byId("every-model-section").hidden = !lines.length;
  byId("every-model-title").textContent = card ? `Every model on the ${card.name}` : "";
  byId("every-model").replaceChildren(headRow("Model", "Use", "Expect"), element("tbody", {}, ...lines));
}

function drawChoice() {
  const chosen = byId("my-card").value;
  const card = cards.find((one) => one.id === chosen);
  const parts = card ? cardAnswerParts(card, byId("my-model").value) : measuringParts(chosen === ABSENT_CARD);
  byId("answer").replaceChildren(...parts.filter(Boolean));
  drawEveryModel(card);
  for (const body of byId("ranking").tBodies) body.classList.toggle("chosen", body.dataset.card === chosen);
}

function drawBoard(chosenCard) {
  const listed = cards.map((card) => [card.id, card.name + (card.isOwn ? " (yours)" : "")]);
  fillSelect("my-card", [["", "Choose your card"], [ABSENT_CARD, "My card is not here"], ...listed], chosenCard);
  byId("origin").textContent = originOf(runs);
  fillSelect("my-model", modelsWithAnswers().map((model) => [model, model]), byId("my-model").value || FIRST_MODEL);
  drawRanking();
  drawChoice();
}
