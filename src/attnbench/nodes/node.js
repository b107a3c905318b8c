// For ComfyUI's front end: results, in a box on each node or in the sidebar, and the setting that needs no node.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const EXTENSION = "attnbench";
const BOX_NAME = "attnbench_text";
const SETTING = "attnbench.auto";
const SETTING_NAME = "Attention Auto for every workflow";
const QUALITIES = ["off", "exact", "balanced", "fast"];
const HINTS = {
  AttentionAuto: "Generate. What was chosen, and the time that it saves, will show here.",
  AttentionCapture: "Generate once. The command to run next will show here.",
};

// A tab switch and an undo build all nodes anew, so the texts are kept here. They are not saved with the workflow,
// since they can name the user's folders.
const textsByTab = new WeakMap();
const tabThatQueued = new Map(); // by the workflow's id, which two tabs share if they were opened from one file
let filledBoxes = [];

const rootGraph = () => app.rootGraph ?? app.graph;
const openTab = () => app.extensionManager?.workflow?.activeWorkflow ?? rootGraph();

// The clipboard API is absent when ComfyUI is reached over a network.
function copy(text) {
  document.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
    event.stopImmediatePropagation(); // ComfyUI would copy the selected nodes
  }, { capture: true, once: true });
  document.execCommand("copy");
}

function resultBox(hint) {
  const box = document.createElement("div");
  box.style.cssText = "display: flex; flex-direction: column; gap: 4px; height: 100%";
  const area = box.appendChild(document.createElement("textarea"));
  area.readOnly = true;
  area.placeholder = hint;
  area.style.cssText = `flex: 1; min-height: 150px; resize: none; border: 0; border-radius: 6px; padding: 6px;
    font: 12px sans-serif; background: var(--comfy-input-bg); color: var(--input-text)`;
  const button = box.appendChild(document.createElement("button"));
  const show = ({ text = "", markdown = "" }) => {
    // A capture's message ends with its command.
    const command = text.includes(" --replay ") ? text.slice(text.lastIndexOf("\n") + 1) : "";
    const label = markdown ? "Copy as Markdown" : command ? "Copy the command" : "Copy";
    if (area.value !== text) area.value = text; // the user may be selecting some of it
    if (button.textContent !== label) button.textContent = label;
    button.onclick = () => copy(markdown || command || text);
  };
  show({});
  return { box, show };
}

function boxOf(node) {
  const found = node.widgets?.find((widget) => widget.name === BOX_NAME);
  if (found) return found;
  const { box, show } = resultBox(HINTS[node.comfyClass] ?? "");
  const options = { getValue: () => "", setValue() {}, getMinHeight: () => 210, serialize: false, hideOnZoom: false };
  const widget = Object.assign(node.addDOMWidget(BOX_NAME, EXTENSION, box, options), { serialize: false, show });
  node.setSize([Math.max(node.size[0], 460), Math.max(node.size[1], node.computeSize()[1])]);
  return widget;
}

const together = (results) => ({
  text: results.map((result) => result.text).filter(Boolean).join("\n\n"),
  markdown: results.map((result) => result.markdown).filter(Boolean).join("\n\n"),
});

// The id of a node in a subgraph is a path, such as 5:2. Each subgraph around it shows the text too.
function nodesOnPath(path) {
  let graph = rootGraph();
  return path.split(":").map((id) => {
    const node = graph?.getNodeById(id);
    graph = node?.subgraph;
    return node;
  });
}

function showTexts() {
  const results = new Map();
  for (const [path, result] of textsByTab.get(openTab()) ?? []) {
    const nodes = nodesOnPath(path);
    if (!(nodes.at(-1)?.comfyClass in HINTS)) continue;
    for (const node of nodes) results.set(node, [...(results.get(node) ?? []), result]);
  }
  const boxes = new Map([...results].map(([node, own]) => [boxOf(node), together(own)]));
  for (const box of new Set([...filledBoxes, ...boxes.keys()])) box.show(boxes.get(box) ?? {});
  filledBoxes = [...boxes.keys()];
}

function keepText({ detail }) {
  if (detail.node === null) return showInSidebar({ result: detail });
  const tab = tabThatQueued.get(detail.workflow) ?? (detail.workflow === rootGraph().id ? openTab() : null);
  if (!tab) return;
  if (!textsByTab.has(tab)) textsByTab.set(tab, new Map());
  textsByTab.get(tab).set(detail.node, detail);
  showTexts();
}

const sidebarBox = resultBox("Turn it on above, and generate twice. The time that it saves will show here.");
const unwired = { reach: {}, result: {} };
const qualityChoice = document.createElement("select");
qualityChoice.append(...QUALITIES.map((quality) => new Option(quality)));
let lastToast = "";

function showInSidebar(news) {
  Object.assign(unwired, news);
  sidebarBox.show(together([unwired.reach, unwired.result]));
}

// A result that differs from the last only in its figures does not pop up again.
function toastNews() {
  const lines = together([unwired.reach, unwired.result]).text.split("\n").filter(Boolean);
  const detail = lines.find((line) => line.startsWith("Attention Auto"));
  const wording = detail?.replace(/[\d.]+/g, "");
  if (!detail || wording === lastToast) return;
  lastToast = wording;
  app.extensionManager.toast.add({ severity: "info", summary: "See attnbench in the sidebar", detail, life: 12000 });
}

function renderSidebar(holder) {
  const panel = document.createElement("div");
  panel.style.cssText = "display: flex; flex-direction: column; gap: 8px; height: 100%; padding: 12px; font-size: 13px";
  const label = panel.appendChild(Object.assign(document.createElement("label"), { textContent: `${SETTING_NAME}: ` }));
  const choice = label.appendChild(qualityChoice);
  choice.value = app.extensionManager.setting.get(SETTING);
  choice.onchange = () => app.extensionManager.setting.set(SETTING, choice.value);
  const wire = panel.appendChild(document.createElement("button"));
  wire.textContent = "Add Attention Auto to this workflow";
  wire.onclick = () => app.extensionManager.command.execute("attnbench.addAuto");
  panel.appendChild(sidebarBox.box);
  holder.style.height = "100%";
  holder.replaceChildren(panel);
}

app.registerExtension({
  name: EXTENSION,
  settings: [
    {
      id: SETTING,
      name: SETTING_NAME,
      category: [EXTENSION, "Attention Auto", "Every workflow"],
      tooltip: `Uses the quickest right attention kernel, with no node. Start with balanced. A node that you wired wins.
        A server with --multi-user needs the variable ATTNBENCH_AUTO instead.`,
      type: "combo",
      options: QUALITIES,
      defaultValue: "off",
      onChange: (value) => (qualityChoice.value = value),
    },
  ],
  nodeCreated(node) {
    if (node.comfyClass in HINTS) boxOf(node).beforeQueued = () => tabThatQueued.set(rootGraph().id, openTab());
  },
  setup() {
    api.addEventListener("attnbench.text", keepText);
    api.addEventListener("attnbench.reach", ({ detail }) => {
      showInSidebar(detail.text ? { reach: detail, result: {} } : { reach: {} }); // the last result was another model's
    });
    api.addEventListener("execution_success", toastNews);
    const tab = { id: EXTENSION, title: EXTENSION, tooltip: "Attention Auto", icon: "pi pi-bolt", type: "custom" };
    app.extensionManager.registerSidebarTab({ ...tab, render: renderSidebar });
    setInterval(showTexts, 300); // no hook tells when another tab has become the open one
  },
});
