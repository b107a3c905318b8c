// SVG charts. Colours are written into each one, so that a saved picture looks the same.

// First Okabe and Ito's colours for colour-blind readers, then one more for each known kernel. Shapes and labels repeat what they say.
const PALETTE = [
  "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c8c8c", "#7b4fd6", "#a6c400", "#8b5a2b", "#e6194b",
  "#00c8c0", "#5b6b00", "#ff9d9a", "#3c4fff", "#a01860", "#c9b88a", "#3d7a7a", "#ff3ddb", "#55e06a", "#b8a9ff",
];
const colourOf = (style) => PALETTE[style] ?? `hsl(${(style * 137.5) % 360} 60% 45%)`;
const MARGIN = 12;
const MARKERS = [
  "m-4,0a4,4 0 1 0 8,0a4,4 0 1 0-8,0", "m-4,-4h8v8h-8z", "m0,-5l5,9h-10z", "m0,-5l5,5l-5,5l-5,-5z", "m0,5l5,-9h-10z",
  "m-5,-2h3v-3h4v3h3v4h-3v3h-4v-3h-3z",
];
const DASHES = ["none", "7 3", "2 3", "9 3 2 3", "13 5", "1 6"];
const CHARACTER_WIDTH = 6.6;

const formatFigure = (value) => (value >= 1000 ? value.toFixed(0) : String(Number(value.toPrecision(3))));
const clipped = (text, width) => {
  const room = Math.max(4, Math.floor(width / CHARACTER_WIDTH));
  return text.length > room ? `${text.slice(0, room - 3)}...` : text;
};

class Chart {
  constructor(width, title) {
    const style = getComputedStyle(document.documentElement);
    for (const name of ["paper", "ink", "faint", "line", "warn"]) this[name] = style.getPropertyValue(`--${name}`).trim();
    this.width = width;
    this.svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    this.set(this.svg, { width: width + 2 * MARGIN, "font-family": "system-ui, sans-serif", "font-size": 12, fill: this.ink, role: "group", "aria-label": title });
    this.add("rect", { x: -MARGIN, y: -MARGIN, width: "100%", height: "100%", fill: this.paper });
    this.y = 0;
    this.labels = [];
    this.paragraph(title, { "font-weight": 600 });
  }

  set(node, attributes) {
    for (const name in attributes) node.setAttribute(name, attributes[name]);
    return node;
  }

  add(tag, attributes, text, parent = this.svg) {
    const node = parent.appendChild(this.set(document.createElementNS(this.svg.namespaceURI, tag), attributes));
    if (text) node.textContent = text;
    return node;
  }

  paragraph(text, attributes = {}, x = 0) {
    const room = Math.max(10, Math.floor((this.width - x) / (CHARACTER_WIDTH + 0.6)));
    for (const line of text.match(new RegExp(`.{1,${room}}(?=\\s|$)|\\S{1,${room}}`, "g")) ?? []) {
      this.add("text", { x, y: (this.y += 16), ...attributes }, line.trim());
    }
  }

  marker(style, x, y, hollow = false) {
    const colour = colourOf(style);
    return this.add("path", { d: `M${x},${y}${MARKERS[style % MARKERS.length]}`, fill: hollow ? this.paper : colour, stroke: colour });
  }

  // Beside the point, on the first side that no other label has taken. Where all are taken, the point's tooltip serves.
  labelNear(pointX, pointY, text) {
    const sides = [[7, -4], [-13, -4], [7, 13], [-13, 13], [-3, -9], [-3, 18]].map(([across, down]) => [pointX + across, pointY + down]);
    const free = sides.find(([x, y]) => this.labels.every(([otherX, otherY]) => Math.abs(x - otherX) > 9 || Math.abs(y - otherY) > 14));
    if (!free) return;
    this.labels.push(free);
    this.add("text", { x: free[0], y: free[1], "font-size": 10 }, text);
  }

  finish(origin) {
    this.y += 4;
    this.paragraph(`${origin} Attention is only part of a step.`, { fill: this.faint, "font-size": 11 });
    const height = this.y + 2 * MARGIN;
    return this.set(this.svg, { height, viewBox: `${-MARGIN} ${-MARGIN} ${this.width + 2 * MARGIN} ${height}` });
  }
}

// groups: [{ name, note, bars: [{ name, mark, style, value, note, detail, remark }] }]
// The axis spans all of them, though only the first `count` are drawn.
function barChart(width, title, format, groups, count, origin) {
  const chart = new Chart(width, title);
  const largest = groups.reduce((most, group) => Math.max(most, ...group.bars.map((bar) => bar.value ?? 0)), 0) || 1;
  const isNarrow = width < 560; // names then stand above their bars
  const left = isNarrow ? 0 : 200;
  const span = width - left - (isNarrow ? 140 : Math.min(340, width * 0.45));
  for (const group of groups.slice(0, count)) {
    chart.y += 6;
    chart.paragraph(group.name, { fill: chart.faint, "font-weight": 600 });
    if (group.note) chart.paragraph(group.note, { fill: chart.warn });
    for (const bar of group.bars) {
      if (isNarrow) chart.add("text", { x: 0, y: (chart.y += 22) }, clipped(`${bar.name} ${bar.mark}`.trim(), width));
      const y = (chart.y += isNarrow ? 16 : 19);
      const length = bar.value == null ? 0 : Math.max(1, (bar.value / largest) * span);
      if (!isNarrow) chart.add("text", { x: left - 6, y, "text-anchor": "end" }, clipped(bar.name, left - 6));
      if (length) {
        chart.add("rect", { x: left, y: y - 11, width: length, height: 14, fill: colourOf(bar.style), opacity: bar.note ? 0.4 : 1 });
      }
      const text = [bar.value == null ? "" : format(bar.value), !isNarrow && bar.mark, bar.note || bar.remark].filter(Boolean).join(" ");
      const full = bar.detail ? `${text}: ${bar.detail}` : text;
      const label = chart.add("text", { x: left + length + 4, y, fill: bar.note ? chart.warn : chart.ink }, clipped(full, width - left - length - 4));
      if (bar.detail) chart.add("title", {}, full, label);
    }
  }
  return chart.finish(origin);
}

function logAxis(values, from, to) {
  const low = Math.log10(Math.min(...values) / 1.15);
  const high = Math.log10(Math.max(...values) * 1.15);
  const steps = high - low > 2.5 ? [1] : high - low > 0.9 ? [1, 2, 5] : high - low > 0.3 ? [1, 1.5, 2, 3, 5, 7] : [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9];
  const ticks = [];
  for (let power = Math.floor(low); power <= high; power++) ticks.push(...steps.map((step) => step * 10 ** power));
  return {
    at: (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from),
    ticks: ticks.filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high),
  };
}

// series: [{ kernel, style, card, cardIndex, points: [{ x, y, hollow }] }]. Lines join points; without them, points get their card's number.
function logChart(width, title, [xName, yName], series, joined, note, origin) {
  const chart = new Chart(width, title);
  const points = series.flatMap((one) => one.points);
  if (!points.length) {
    chart.paragraph("Nothing to draw for this choice.", { fill: chart.faint });
    chart.paragraph(note, { fill: chart.faint });
    return chart.finish(origin);
  }
  chart.paragraph(yName, { fill: chart.faint });
  const [top, bottom] = [chart.y + 10, chart.y + 270];
  const x = logAxis(points.map((point) => point.x), 50, width - 20);
  const y = logAxis(points.map((point) => point.y), bottom, top);
  let labelEnd = 0;
  for (const tick of x.ticks) {
    const half = (formatFigure(tick).length * CHARACTER_WIDTH) / 2 + 5;
    if (x.at(tick) - half < labelEnd) continue;
    labelEnd = x.at(tick) + half;
    chart.add("path", { d: `M${x.at(tick)},${top}V${bottom}`, stroke: chart.line });
    chart.add("text", { x: x.at(tick), y: bottom + 15, "text-anchor": "middle" }, formatFigure(tick));
  }
  for (const tick of y.ticks) {
    chart.add("path", { d: `M50,${y.at(tick)}H${width - 20}`, stroke: chart.line });
    chart.add("text", { x: 45, y: y.at(tick) + 4, "text-anchor": "end" }, formatFigure(tick));
  }
  chart.y = bottom + 17;
  chart.paragraph(xName, { fill: chart.faint }, 50);
  const cards = new Map(series.map((one) => [one.cardIndex, one.card]));
  for (const one of series) {
    const placed = one.points.map((point) => [x.at(point.x), y.at(point.y)]);
    if (joined) {
      const stroke = colourOf(one.style);
      chart.add("polyline", { points: placed.join(" "), fill: "none", stroke, "stroke-width": 1.5, "stroke-dasharray": DASHES[one.cardIndex] });
    }
    one.points.forEach((point, index) => {
      const about = `${one.card}, ${one.kernel}: ${xName} ${formatFigure(point.x)}, ${yName} ${formatFigure(point.y)}`;
      chart.add("title", {}, about, chart.marker(one.style, ...placed[index], point.hollow));
      if (!joined && cards.size > 1) chart.labelNear(...placed[index], String(one.cardIndex + 1));
    });
  }
  chart.y += 22;
  let left = 0;
  for (const [kernel, style] of new Map(series.map((one) => [one.kernel, one.style]))) {
    const needed = kernel.length * CHARACTER_WIDTH + 30;
    if (left && left + needed > width) [left, chart.y] = [0, chart.y + 17];
    chart.marker(style, left + 6, chart.y - 4);
    chart.add("text", { x: left + 16, y: chart.y }, kernel);
    left += needed;
  }
  for (const [index, card] of cards) {
    if (joined) chart.add("path", { d: `M0,${chart.y + 12}h30`, stroke: chart.ink, "stroke-dasharray": DASHES[index] });
    chart.paragraph(joined || cards.size === 1 ? card : `${index + 1}: ${card}`, {}, joined ? 36 : 0);
  }
  chart.paragraph(note, { fill: chart.faint });
  return chart.finish(origin);
}

async function savePicture(svg) {
  const name = svg.getAttribute("aria-label").toLowerCase().match(/[\p{L}\d]+/gu).join("-").slice(0, 200);
  const image = new Image();
  image.src = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
  await image.decode();
  const scale = Math.min(2, 16000 / image.height); // browsers refuse a taller canvas
  const canvas = Object.assign(document.createElement("canvas"), { width: image.width * scale, height: image.height * scale });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  const picture = await new Promise((resolve) => canvas.toBlob(resolve));
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(picture), download: `attnbench-${name}.png` }).click();
}
