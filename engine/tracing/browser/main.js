// Puts the page together, and draws it again whenever the view, the window or the colour scheme changes.

const BOTTOM_MARGIN = 12;
const MIN_PANEL_HEIGHT = 150; // More runs than fit at this height make the page scroll.
const OTHER_COLOURS = ["text", "muted", "line", "idle", "curve", "chosen", "decoding_alternate"];
const SLOT_LEGEND = [
  { label: "encoding images", names: ["tower"] },
  { label: "prompt chunk", names: ["prompt"] },
  { label: "between chunks", names: ["paused"] },
  { label: "decoding (odd and even requests)", names: ["decoding", "decoding_alternate"] },
  { label: "idle", names: ["idle"] },
];
const CURVE_LEGEND = { label: "curves, at each pixel's peak", names: ["curve"] };

// A wait can have many colours, so the legend lists only the colours that this log uses.
function addLegend(runs) {
  const drawn = new Set();
  for (const { lanes, bars } of runs) {
    for (const lane of [...lanes.queue, ...lanes.failures]) lane.forEach(bar => drawn.add(bars.kind[bar]));
  }
  const kinds = DATA.kinds.filter((_, index) => drawn.has(index));
  const entryOf = ({ name, label }) => ({ label: label.split(": ").at(-1), names: [name] });
  const groups = {
    "In a slot": SLOT_LEGEND,
    "Waiting for": kinds.filter(kind => kind.advice).map(entryOf),
    Also: [...kinds.filter(kind => !kind.advice).map(entryOf), CURVE_LEGEND],
  };
  for (const [title, entries] of Object.entries(groups).filter(([, entries]) => entries.length)) {
    const line = addElement("p", document.getElementById("legend"));
    addElement("b", line, title);
    for (const { label, names } of entries) {
      const entry = addElement("span", line);
      names.forEach(name => addSwatch(entry, name));
      entry.append(label);
    }
  }
}

function layOutPanels(panels) {
  const room = innerHeight - document.getElementById("panels").offsetTop - BOTTOM_MARGIN;
  const headingHeight = Math.max(...panels.map(panel => panel.heading.offsetHeight));
  const height = Math.max(MIN_PANEL_HEIGHT, room / panels.length - headingHeight);
  const mostIn = band => Math.max(...panels.map(panel => panel.run.lanes[band].length));
  const mostLanes = { failures: mostIn("failures"), queue: mostIn("queue"), slots: mostIn("slots") };
  panels.forEach(panel => panel.layOut(height, mostLanes));
}

function drawPanels(panels) {
  const style = getComputedStyle(document.documentElement);
  const names = [...DATA.kinds.map(kind => kind.name), ...OTHER_COLOURS];
  const colours = Object.fromEntries(names.map(name => [name, style.getPropertyValue(`--${name}`)]));
  const peaks = panels.map(panel => panel.measure());
  const highest = peaks[0].map((_, curve) => Math.max(...peaks.map(each => each[curve])));
  panels.forEach(panel => panel.draw(colours, highest));
  panels.forEach(panel => panel.updateTooltip());
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const isTyping = event.target instanceof HTMLInputElement;
  if (event.key === "Escape") {
    if (view.selected && !isTyping) view.select(null);
    else list.clearSearch();
  } else if (isTyping) {
    return;
  } else if (event.key === "/") {
    event.preventDefault();
    list.focusSearch();
  } else {
    view.handleKey(event);
  }
}

// In a narrow window the card lies over the bottom of the page, so the bars must stay above it.
function showSelected() {
  showDetails(view.selected);
  if (!view.selected) return;
  const card = document.getElementById("details");
  const bottom = getComputedStyle(card).position === "fixed" ? card.getBoundingClientRect().top : innerHeight;
  panels.find(panel => panel.run === view.selected.run).scrollTo(view.selected, bottom);
}

let nextFrame = 0;
function drawSoon() {
  cancelAnimationFrame(nextFrame);
  nextFrame = requestAnimationFrame(() => drawPanels(panels));
}

const runs = DATA.runs.map((data, position) => new Run(data, position));
const view = new View(Math.max(...DATA.runs.map(data => data.lastEvent)));
const panels = runs.map(run => new Panel(run, view, document.getElementById("panels")));
const list = new RequestList(runs.flatMap(run => run.requests), view);
addLegend(runs);
DATA.notices.forEach(notice => addElement("p", document.getElementById("notices"), notice));
layOutPanels(panels);
drawPanels(panels);

view.addEventListener("move", drawSoon);
view.addEventListener("select", drawSoon);
view.addEventListener("select", showSelected);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawSoon);
addEventListener("keydown", handleKey);
addEventListener("resize", () => {
  layOutPanels(panels);
  drawSoon();
});
