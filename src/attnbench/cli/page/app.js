// Adding and removing files, and what each control does.

let addedCount = 0;

function drawOwnFiles() {
  const remove = (run, place) => () => {
    runs.splice(runs.indexOf(run), 1);
    hidden.runs.delete(run.name);
    byId("messages").replaceChildren();
    drawEverything(byId("my-card").value === run.card ? "" : undefined); // another's run must not take its place
    const left = byId("own-files").querySelectorAll("button");
    (left[Math.min(place, left.length - 1)] ?? byId("files")).focus();
  };
  byId("own-files").replaceChildren(...runsByCard().filter((run) => run.isOwn).map((run, place) =>
    element("li", {}, `${run.name} `, element("button", { onclick: remove(run, place), ariaLabel: `Remove ${run.name}` }, "Remove"))));
}

function drawEverything(chosenCard) {
  groupByCard();
  fillFilters();
  drawDetails();
  drawBoard(chosenCard);
  drawOwnFiles();
}

function addRun(run) {
  const twin = runs.find((other) => other.card === run.card && fingerprintOf(other) === fingerprintOf(run));
  if (twin) throw new Error(twin.name === run.name ? "already added." : `already added, as ${twin.name}.`);
  const name = run.name;
  for (let copy = 2; runs.some((other) => other.name === run.name); copy++) run.name = `${name} (${copy})`;
  runs.push(Object.assign(run, { isOwn: true, standing: -++addedCount }));
}

async function addFiles(files) {
  const messages = [];
  let chosenCard;
  for (const file of files) {
    try {
      const run = await readResultFile(file);
      addRun(run);
      chosenCard = run.card;
      messages.push(element("li", {}, `Added ${run.name}.`));
    } catch (error) {
      messages.push(element("li", { className: "warn" }, `${file.name}: ${error.message}`));
    }
  }
  drawEverything(chosenCard);
  byId("messages").replaceChildren(...messages);
  byId("messages").scrollIntoView({ block: "nearest" });
}

byId("files").onchange = async ({ target }) => {
  await addFiles([...target.files]);
  target.value = "";
};
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") addFiles([...event.dataTransfer.files]);
  });
}
for (const id of ["reference", "heat-kernel"]) byId(id).onchange = drawHeat;
for (const id of ["model", "row", "metric"]) byId(id).onchange = drawCharts;
for (const button of document.querySelectorAll("[data-save]")) {
  button.onclick = () => {
    if (button.dataset.save === "bars") drawAllBars();
    savePicture(byId(button.dataset.save).firstChild);
  };
}
matchMedia("(prefers-color-scheme: dark)").onchange = drawCharts;
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (drawnWidth !== innerWidth) drawCharts(); // a phone also resizes as its address bar slides
  drawnWidth = innerWidth;
});
fillSelect("metric", [...METRICS].map(([name, [title]]) => [name, title]));
byId("my-card").onchange = drawChoice;
byId("my-model").onchange = () => drawBoard();
groupByCard();
hidden.runs = new Set(runs.filter((run) => !run.speaksForCard).map((run) => run.name));
drawEverything();
