// For ComfyUI's front end: a box on each node in which its whole message can be read and copied.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const EXTENSION = "attnbench";
const BOX_NAME = "attnbench_text";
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

function boxOf(node) {
  const found = node.widgets?.find((widget) => widget.name === BOX_NAME);
  if (found) return found;
  const box = document.createElement("div");
  box.style.cssText = "display: flex; flex-direction: column; gap: 4px; height: 100%";
  const text = box.appendChild(document.createElement("textarea"));
  text.readOnly = true;
  text.placeholder = HINTS[node.comfyClass] ?? "";
  text.style.cssText = `flex: 1; min-height: 150px; resize: none; border: 0; border-radius: 6px; padding: 6px;
    font: 12px sans-serif; background: var(--comfy-input-bg); color: var(--input-text)`;
  const button = box.appendChild(document.createElement("button"));
  button.textContent = "Copy";
  // A capture's message ends with its command.
  const commandStart = () => (text.value.includes(" --replay ") ? text.value.lastIndexOf("\n") + 1 : 0);
  button.onclick = () => {
    text.focus();
    text.setSelectionRange(commandStart(), text.value.length);
    document.execCommand("copy"); // the clipboard API is absent when ComfyUI is reached over a network
  };
  const show = (value) => {
    if (text.value === value) return; // the user may be selecting some of it
    text.value = value;
    button.textContent = commandStart() ? "Copy the command" : "Copy";
  };
  const options = { getValue: () => "", setValue() {}, getMinHeight: () => 210, serialize: false, hideOnZoom: false };
  const widget = Object.assign(node.addDOMWidget(BOX_NAME, EXTENSION, box, options), { serialize: false, show });
  node.setSize([Math.max(node.size[0], 460), Math.max(node.size[1], node.computeSize()[1])]);
  return widget;
}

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
  const texts = new Map();
  for (const [path, text] of textsByTab.get(openTab()) ?? []) {
    const nodes = nodesOnPath(path);
    if (!(nodes.at(-1)?.comfyClass in HINTS)) continue;
    for (const node of nodes) texts.set(node, texts.has(node) ? `${texts.get(node)}\n\n${text}` : text);
  }
  const boxes = new Map([...texts].map(([node, text]) => [boxOf(node), text]));
  for (const box of new Set([...filledBoxes, ...boxes.keys()])) box.show(boxes.get(box) ?? "");
  filledBoxes = [...boxes.keys()];
}

function keepText({ detail }) {
  const tab = tabThatQueued.get(detail.workflow) ?? (detail.workflow === rootGraph().id ? openTab() : null);
  if (!tab) return;
  if (!textsByTab.has(tab)) textsByTab.set(tab, new Map());
  textsByTab.get(tab).set(detail.node, detail.text);
  showTexts();
}

app.registerExtension({
  name: EXTENSION,
  nodeCreated(node) {
    if (node.comfyClass in HINTS) boxOf(node).beforeQueued = () => tabThatQueued.set(rootGraph().id, openTab());
  },
  setup() {
    api.addEventListener("attnbench.text", keepText);
    setInterval(showTexts, 300); // no hook tells when another tab has become the open one
  },
});
