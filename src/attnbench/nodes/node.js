// For ComfyUI's front end: a box on each node in which its whole message can be read and copied.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const EXTENSION = "attnbench";
const BOX_NAME = "$$node-text-preview"; // ComfyUI then fills this box, and adds no small one of its own
const HINTS = {
  AttentionAuto: "Generate once. What was chosen, and the s/it before and after, will show here.",
  AttentionCapture: "Generate once. The command to run next will show here.",
};

function boxOf(node) {
  const found = node.widgets?.find((widget) => widget.name === BOX_NAME);
  if (found?.isAttnbench) return found;
  if (found) node.removeWidget(found);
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
  const setValue = (value) => {
    text.value = value ?? "";
    button.textContent = commandStart() ? "Copy the command" : "Copy";
  };
  const options = { getValue: () => text.value, setValue, getMinHeight: () => 210, serialize: false, hideOnZoom: false };
  const widget = Object.assign(node.addDOMWidget(BOX_NAME, EXTENSION, box, options), { serialize: false, isAttnbench: true });
  node.setSize([Math.max(node.size[0], 460), Math.max(node.size[1], node.computeSize()[1])]);
  return widget;
}

function showMessage({ detail }) {
  let graph = app.rootGraph ?? app.graph;
  let node;
  for (const id of String(detail.nodeId).split(":")) {
    node = graph?.getNodeById(id);
    graph = node?.subgraph;
  }
  const isOurs = node && (node.comfyClass in HINTS || node.subgraph) && /^Attention (Auto|Capture)/.test(detail.text);
  if (isOurs) boxOf(node).value = detail.text;
}

app.registerExtension({
  name: EXTENSION,
  nodeCreated: (node) => node.comfyClass in HINTS && boxOf(node),
  setup: () => api.addEventListener("progress_text", showMessage),
});
