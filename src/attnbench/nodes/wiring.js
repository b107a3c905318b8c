// For ComfyUI's front end: the command that wires Attention Auto. It goes by the types of links, so it knows no pack.
import { app } from "../../scripts/app.js";

const COMMAND = "attnbench.addAuto";
const LABEL = "Add Attention Auto to this workflow";
const AUTO = "AttentionAuto";
const [MUTED, BYPASSED] = [2, 4];
const MAX_DEPTH = 200; // links can form a cycle
const GAP = 40;
// A node that takes a model and gives one of these samples, guides, or hands the model to a sampler in a bundle.
const SAMPLED = /^(LATENT|IMAGE|VIDEO|AUDIO|SEGS|GUIDER)$|SAMPLER_?(ARGS|SETTING|PROVIDER)|KSAMPLER/;
const BUNDLE = /PIPE|RGTHREE_CONTEXT|TUPLE/;
const USE_THE_SETTING = 'Turn on "Attention Auto for every workflow" in the sidebar\'s attnbench tab.';

const linkOf = (graph, id) => (id == null ? undefined : graph.getLink(id));
const typesOf = (slots) => (slots ?? []).map((slot) => String(slot.type));

// Each graph that is in use, with the nodes that hold it.
function graphsIn(graph, hosts = new Map([[graph, []]])) {
  for (const node of graph.nodes.filter((node) => node.subgraph)) {
    const isNew = !hosts.has(node.subgraph);
    hosts.set(node.subgraph, [...(hosts.get(node.subgraph) ?? []), node]);
    if (isNew) graphsIn(node.subgraph, hosts);
  }
  return hosts;
}

function takesModel(node, slot) {
  const input = node.inputs[slot];
  return input.type === "MODEL" || (input.type === "*" && linkOf(node.graph, input.link)?.type === "MODEL");
}

const modelSlots = (node) => [...(node.inputs ?? []).keys()].filter((slot) => takesModel(node, slot));

const modelInputs = (node) => modelSlots(node).map((slot) => [node, slot]);
const linkInto = (node, slot) => linkOf(node.graph, node.inputs?.[slot]?.link);
const modelLink = (node) => linkInto(node, modelSlots(node)[0] ?? (node.isVirtualNode ? 0 : -1));

// The nodes that feed a link, one for each use of its subgraph. Where none does, it is null.
function originsOf(graph, link, hosts, depth = 0) {
  const through = (owner, next) => originsOf(owner, next, hosts, depth + 1);
  if (!link || depth > MAX_DEPTH) return [null];
  const { origin_slot: slot } = link;
  if (link.originIsIoNode) return hosts.get(graph).flatMap((host) => through(host.graph, linkInto(host, slot)));
  const origin = graph.getNodeById(link.origin_id);
  if (!origin || origin.mode === MUTED) return [null];
  if (origin.type === AUTO) return [origin];
  if (origin.isVirtualNode && !origin.subgraph && !origin.inputs?.length) return through(graph, origin.getInputLink(0));
  if (origin.mode === BYPASSED || (origin.isVirtualNode && !origin.subgraph)) return through(graph, modelLink(origin));
  const inside = origin.subgraph;
  return inside ? through(inside, linkOf(inside, inside.outputs[slot]?.linkIds[0])) : [origin];
}

// Whether the model on that link has been through our node. Patches keep what it adds.
function isServed(graph, link, hosts, depth = 0) {
  const passesItOn = (node) => depth < MAX_DEPTH && isServed(node.graph, modelLink(node), hosts, depth + 1);
  return originsOf(graph, link, hosts).every((node) => node && (node.type === AUTO || passesItOn(node)));
}

function isSampler(node) {
  const gives = typesOf(node.outputs);
  const hasPrompt = typesOf(node.inputs).some((type) => type === "CONDITIONING" || BUNDLE.test(type));
  const handsModelOn = node.outputs?.some((output) => output.type === "MODEL" && output.links?.length);
  const samples = gives.some((type) => SAMPLED.test(type)) && (hasPrompt || !handsModelOn);
  return !node.subgraph && (samples || gives.some((type) => BUNDLE.test(type)));
}

// A node with no output that takes a model sends it on without a link, as Anything Everywhere does.
function modelEnds(graph, lacksLinks) {
  const nodes = graph.nodes.filter((node) => isSampler(node) || (lacksLinks && !node.outputs?.length));
  return nodes.flatMap(modelInputs);
}

const overlap = (a, b) => a[0] < b[0] + b[2] && b[0] < a[0] + a[2] && a[1] < b[1] + b[3] && b[1] < a[1] + a[3];
const boundsOf = (item) => [item.pos[0] - GAP / 2, item.pos[1] - GAP, item.size[0] + GAP, item.size[1] + 1.5 * GAP];

// Packs mute whole groups by where nodes lie, so it must not lie in a group that its sampler is not in.
function placeNear(auto, sampler) {
  const { nodes, groups } = sampler.graph;
  const otherGroups = groups.filter((group) => !overlap(boundsOf(group), [...sampler.pos, 1, 1]));
  const taken = [...nodes, ...otherGroups].map(boundsOf);
  for (let distance = 0; ; distance += GAP) {
    for (const [left, down] of [[0, -1], [0, 1], [1, 0], [1, -1], [1, 1]]) {
      auto.pos = [sampler.pos[0] - auto.size[0] - GAP - left * distance, sampler.pos[1] + down * distance];
      if (!taken.some((bounds) => overlap(bounds, boundsOf(auto)))) return;
    }
  }
}

function wireBefore(sampler, slot, link) {
  const { graph } = sampler;
  const auto = LiteGraph.createNode(AUTO);
  placeNear(auto, sampler);
  graph.add(auto);
  const fed = link.originIsIoNode
    ? graph.inputs[link.origin_slot].connect(auto.inputs[0], auto)
    : graph.getNodeById(link.origin_id)?.connect(link.origin_slot, auto, 0);
  if (fed && auto.connect(0, sampler, slot)) return true;
  graph.remove(auto);
  return false;
}

// Say why that loader's model cannot be wired, if that is so.
function outOfReach(loader) {
  const label = `${loader.type} (node ${loader.id})`;
  const name = loader.type.startsWith("Nunchaku") ? "attention" : "attention_mode";
  const value = loader.widgets?.find((widget) => widget.name === name)?.value;
  if (value !== undefined) {
    const decides = `Its widget ${name} decides, and is set to ${value}.`;
    return `It cannot reach the model of ${label}, which has attention code of its own. ${decides}`;
  }
  const bundles = (loader.outputs ?? []).filter((output) => BUNDLE.test(output.type));
  const takers = bundles.flatMap((output) => output.links ?? []).map((id) => linkOf(loader.graph, id)?.target_id);
  const lacksLink = (node) => node && !modelSlots(node).some((slot) => node.inputs[slot].link != null);
  const isPiped = lacksLink(loader) && takers.some((id) => lacksLink(loader.graph.getNodeById(id)));
  return isPiped ? `${label} sends its model through a pipe, which cannot be wired. ${USE_THE_SETTING}` : "";
}

// A workflow that a script wrote can have a stale counter, or one link for two inputs. Wiring would then lose a link.
function mendLinks(graphs) {
  const highest = graphs.flatMap((graph) => [...graph.links.keys()]).reduce((most, id) => (id > most ? id : most), 0);
  for (const { state } of graphs) state.lastLinkId = Math.max(state.lastLinkId, highest);
  for (const [node, slot] of graphs.flatMap((graph) => graph.nodes).flatMap(modelInputs)) {
    const link = linkInto(node, slot);
    const origin = link && String(link.target_id) !== String(node.id) && node.graph.getNodeById(link.origin_id);
    if (!origin) continue;
    node.inputs[slot].link = null;
    origin.connect(link.origin_slot, node, slot);
  }
}

function wireAll(hosts) {
  mendLinks([...hosts.keys()]);
  const ends = (lacksLinks) => [...hosts.keys()].flatMap((graph) => modelEnds(graph, lacksLinks));
  const outcome = { added: 0, served: 0 };
  for (const [node, slot] of ends(ends(false).some(([node, slot]) => node.inputs[slot].link == null))) {
    const link = linkInto(node, slot);
    // Our node needs its model, and an optional input can do without one.
    const isOptional = node.inputs[slot].shape === LiteGraph.SlotShape.HollowCircle;
    const isCutOff = isOptional && !node.mode && originsOf(node.graph, link, hosts).includes(null);
    if (isServed(node.graph, link, hosts)) outcome.served += 1;
    else if (link && !isCutOff) outcome.added += wireBefore(node, slot, link);
  }
  return outcome;
}

function addAuto() {
  const hosts = graphsIn(app.rootGraph ?? app.graph);
  app.canvas.emitBeforeChange(); // all up to the next call is one step to undo
  let outcome;
  try {
    outcome = wireAll(hosts);
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
  const nodes = [...hosts.keys()].flatMap((graph) => graph.nodes);
  const loaders = nodes.filter((node) => !node.mode && /Load/.test(node.type));
  const unreached = loaders.map(outOfReach).filter(Boolean);
  let summary = outcome.served ? "Attention Auto is wired already" : "No sampler here takes a MODEL link";
  let detail = outcome.served ? "" : USE_THE_SETTING;
  if (outcome.added) {
    summary = `Attention Auto was added ${outcome.added === 1 ? "once" : `${outcome.added} times`}`;
    detail = "Generate twice, and read the node's box. Ctrl+Z takes it out again.";
  }
  const severity = outcome.added && !unreached.length ? "success" : "warn";
  app.extensionManager.toast.add({ severity, summary, detail: unreached.join("\n") || detail, life: 12000 });
}

app.registerExtension({
  name: "attnbench.wiring",
  commands: [{ id: COMMAND, label: LABEL, icon: "pi pi-bolt", function: addAuto }],
  menuCommands: [{ path: ["Edit"], commands: [COMMAND] }],
  getCanvasMenuItems: () => [null, { content: LABEL, callback: addAuto }],
});
