// Draws PANELS, which page.py defines before this script. A panel shows one run: a band of lanes for the queue, a band
// with a lane for each row of the batch (a "slot" to the user), three curves, and the time axis.
//
// Drawing skips whatever falls on a pixel that is already painted, so the cost of a frame depends on the window's size
// far more than on the log's.

// In the order of DRAWN_PHASES in page.py.
const KINDS = [
  { name: "prompt chunk", colour: "#e8871e" },
  { name: "decoding", colour: "#2a6fb0", alternateColour: "#5b9bd5" }, // Two shades tell neighbouring requests apart.
  { name: "between chunks", colour: "#f7d9b0" },
  { name: "waiting", colour: "#9aa5b1" },
  { name: "preempted", colour: "#c81e4b" },
  { name: "restart", colour: "#7b3fb3" },
];
const IDLE = { name: "idle slot", colour: "#f0f2f5" };
const CURVES = [
  { name: "queue length", field: "waiting", format: value => value.toFixed(0) },
  { name: "cache tokens", field: "held_slots", format: value => value.toLocaleString("en") },
  { name: "step time", field: "seconds", format: formatDuration },
];
const TEXT_COLOUR = "#616e7c";
const CURVE_COLOUR = "#7fa99b";

// Sizes in pixels.
const LABEL_WIDTH = 120;
const LABEL_HEIGHT = 12;
const GAP = 8;
const CURVE_HEIGHT = 34;
const AXIS_HEIGHT = 18;
const TICK_SPACING = 90;
const QUEUE_BAND_HEIGHT = 64;
const ROW_BAND_HEIGHT = 512;
const MIN_LANE_HEIGHT = 2;
const MAX_LANE_HEIGHT = 16;

const SEGMENT_FIELDS = 4;
const REQUEST_FIELDS = 4;
const SHORTEST_VIEW_SECONDS = 1e-3;
const WHEEL_UNITS_PER_ZOOM = 400; // Scrolling this far zooms by a factor of e.

const totalSeconds = Math.max(SHORTEST_VIEW_SECONDS, ...PANELS.map(panel => panel.seconds));
const details = document.getElementById("details");

function unpack(base64, TypedArray) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new TypedArray(bytes.buffer);
}

function formatDuration(seconds) {
  if (seconds < 1) return `${Number((seconds * 1e3).toPrecision(3))} ms`;
  return `${Number(seconds.toFixed(2))} s`;
}

function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

function addElement(tag, parent, text = "") {
  const element = document.createElement(tag);
  element.textContent = text;
  return parent.appendChild(element);
}

// Binary search: the first index in [low, high) that passes the test, or `high` if none does.
function firstIndex(low, high, passes) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (passes(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The stretch of time that all panels show.
class View {
  from = 0;
  to = totalSeconds;
  #frame = 0;

  get seconds() {
    return this.to - this.from;
  }

  show(from, to) {
    const seconds = Math.min(totalSeconds, to - from);
    this.from = clamp(from, 0, totalSeconds - seconds);
    this.to = this.from + seconds;
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(drawPanels);
  }
}

// Segments in the order of time, in one flat array. See Segment in page.py.
class Lane {
  constructor(base64) {
    this.values = unpack(base64, Float64Array);
    this.length = this.values.length / SEGMENT_FIELDS;
  }

  segment(index) {
    const at = index * SEGMENT_FIELDS;
    const values = this.values;
    return { start: values[at], end: values[at + 1], kind: KINDS[values[at + 2]], request: values[at + 3] };
  }

  firstEndingAfter(time, fromIndex = 0) {
    return firstIndex(fromIndex, this.length, index => this.values[index * SEGMENT_FIELDS + 1] > time);
  }
}

// A stack of lanes: the queue's, or those of the batch's rows.
class Band {
  constructor({ packedLanes, top, preferredHeight, showsRows }) {
    this.lanes = packedLanes.map(packed => new Lane(packed));
    this.top = top;
    this.showsRows = showsRows;
    const count = Math.max(1, this.lanes.length);
    this.laneHeight = clamp(Math.floor(preferredHeight / count), MIN_LANE_HEIGHT, MAX_LANE_HEIGHT);
    this.bottom = top + Math.max(count * this.laneHeight, LABEL_HEIGHT);
  }

  get label() {
    return this.showsRows ? `${this.lanes.length} slots` : "waiting";
  }
}

class Panel {
  constructor(data) {
    this.data = data;
    this.requests = unpack(data.requests, Float64Array);
    this.stepEnds = unpack(data.stepEnds, Float64Array);
    this.steps = {};
    for (const [field, packed] of Object.entries(data.steps)) this.steps[field] = unpack(packed, Float32Array);

    this.queueBand = new Band({
      packedLanes: data.queueLanes,
      top: 0,
      preferredHeight: QUEUE_BAND_HEIGHT,
      showsRows: false,
    });
    this.rowBand = new Band({
      packedLanes: data.rowLanes,
      top: this.queueBand.bottom + GAP,
      preferredHeight: ROW_BAND_HEIGHT,
      showsRows: true,
    });
    this.curvesTop = this.rowBand.bottom + GAP;
    this.height = this.curvesTop + CURVES.length * (CURVE_HEIGHT + GAP) + AXIS_HEIGHT;
    this.addToPage(document.querySelector("main"));
  }

  addToPage(parent) {
    const { title, seconds, generated } = this.data;
    const count = this.requests.length / REQUEST_FIELDS;
    const rate = generated / Math.max(seconds, 1e-9);
    const heading = addElement("h2", parent, title);
    addElement("span", heading, `${count} requests in ${formatDuration(seconds)}, ${rate.toFixed(0)} tokens/s`);

    this.canvas = addElement("canvas", parent);
    this.canvas.style.height = `${this.height}px`;
    this.canvas.addEventListener("wheel", event => this.zoom(event), { passive: false });
    this.canvas.addEventListener("pointermove", event => (event.buttons ? this.pan(event) : this.hover(event)));
    this.canvas.addEventListener("pointerleave", () => (details.hidden = true));
    this.canvas.addEventListener("dblclick", () => view.show(0, totalSeconds));
  }

  xOf(time) {
    return LABEL_WIDTH + (time - view.from) / this.secondsPerPixel;
  }

  timeAt(x) {
    return view.from + (x - LABEL_WIDTH) * this.secondsPerPixel;
  }

  stepStart(step) {
    return this.stepEnds[step] - this.steps.seconds[step];
  }

  firstStepEndingAfter(time) {
    return firstIndex(0, this.stepEnds.length, step => this.stepEnds[step] > time);
  }

  zoom(event) {
    event.preventDefault();
    const fixed = this.timeAt(Math.max(LABEL_WIDTH, event.offsetX)); // The time under the pointer stays there.
    const factor = Math.max(SHORTEST_VIEW_SECONDS / view.seconds, Math.exp(event.deltaY / WHEEL_UNITS_PER_ZOOM));
    view.show(fixed - (fixed - view.from) * factor, fixed + (view.to - fixed) * factor);
  }

  pan(event) {
    const shift = event.movementX * this.secondsPerPixel;
    view.show(view.from - shift, view.to - shift);
  }

  hover(event) {
    const time = this.timeAt(event.offsetX);
    const lines = [
      `at ${time.toFixed(3)} s`,
      ...this.describeSegment(this.queueBand, event.offsetY, time),
      ...this.describeSegment(this.rowBand, event.offsetY, time),
      ...this.describeStep(time),
    ];
    details.textContent = lines.join("\n");
    details.hidden = event.offsetX < LABEL_WIDTH;
    details.style.left = `${Math.min(event.clientX + 14, innerWidth - details.offsetWidth - 20)}px`;
    details.style.top = `${Math.min(event.clientY + 14, innerHeight - details.offsetHeight - 4)}px`;
  }

  describeSegment(band, y, time) {
    const laneIndex = Math.floor((y - band.top) / band.laneHeight);
    const lane = band.lanes[laneIndex];
    if (!lane) return [];
    const place = band.showsRows ? `slot ${laneIndex}: ` : "";
    const index = lane.firstEndingAfter(time);
    if (index === lane.length || lane.segment(index).start > time + this.secondsPerPixel) {
      return band.showsRows ? [`${place}idle`] : [];
    }
    const { start, end, kind, request } = lane.segment(index);
    const [number, promptTokens, cachedTokens, outputTokens] = this.requests.subarray(request * REQUEST_FIELDS);
    return [
      `${place}request ${number}, ${kind.name} for ${formatDuration(end - start)}`,
      `${promptTokens} prompt tokens (${cachedTokens} cached), ${outputTokens} out`,
    ];
  }

  describeStep(time) {
    const step = this.firstStepEndingAfter(time);
    if (step === this.stepEnds.length || this.stepStart(step) > time + this.secondsPerPixel) return [];
    const { seconds, rows, tokens, waiting, held_slots } = this.steps;
    const ofCache = this.data.cacheSize ? ` of ${this.data.cacheSize}` : "";
    return [
      `step of ${formatDuration(seconds[step])}: ${rows[step]} rows, ${tokens[step]} tokens`,
      `${waiting[step]} waiting, ${held_slots[step]}${ofCache} cache tokens held`,
    ];
  }

  draw() {
    this.width = this.canvas.clientWidth;
    this.secondsPerPixel = view.seconds / (this.width - LABEL_WIDTH);
    this.canvas.width = this.width * devicePixelRatio;
    this.canvas.height = this.height * devicePixelRatio;
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "top";
    this.drawBand(pen, this.queueBand);
    this.drawBand(pen, this.rowBand);
    CURVES.forEach((curve, index) => this.drawCurve(pen, curve, this.curvesTop + index * (CURVE_HEIGHT + GAP)));
    this.drawAxis(pen);
  }

  drawBand(pen, band) {
    pen.fillStyle = TEXT_COLOUR;
    pen.fillText(band.label, 0, band.top);
    const height = band.laneHeight > 3 ? band.laneHeight - 1 : band.laneHeight; // A line between lanes, if it fits.
    band.lanes.forEach((lane, index) => {
      const top = band.top + index * band.laneHeight;
      if (band.showsRows) {
        pen.fillStyle = IDLE.colour;
        pen.fillRect(LABEL_WIDTH, top, Math.max(0, this.xOf(this.data.seconds) - LABEL_WIDTH), height);
      }
      this.drawLane(pen, lane, top, height);
    });
  }

  drawLane(pen, lane, top, height) {
    let index = lane.firstEndingAfter(view.from);
    while (index < lane.length) {
      const { start, end, kind, request } = lane.segment(index);
      if (start >= view.to) break;
      const left = Math.max(LABEL_WIDTH, Math.round(this.xOf(start)));
      const right = clamp(Math.round(this.xOf(end)), left + 1, this.width);
      const seam = right - left > 6 ? 0.5 : 0;
      const isAlternate = kind.alternateColour !== undefined && request % 2 === 1;
      pen.fillStyle = isAlternate ? kind.alternateColour : kind.colour;
      pen.fillRect(left, top, right - left - seam, height);
      index = lane.firstEndingAfter(this.timeAt(right), index + 1);
    }
  }

  // For each column of pixels, the highest value among the steps that overlap it.
  peaksByPixel(values) {
    const peaks = new Float32Array(Math.max(0, this.width - LABEL_WIDTH));
    let step = this.firstStepEndingAfter(view.from);
    for (let pixel = 0; pixel < peaks.length; pixel++) {
      const pixelEnd = this.timeAt(LABEL_WIDTH + pixel + 1);
      while (step < this.stepEnds.length && this.stepStart(step) < pixelEnd) {
        peaks[pixel] = Math.max(peaks[pixel], values[step]);
        if (this.stepEnds[step] > pixelEnd) break; // It goes on into the next pixel.
        step++;
      }
    }
    return peaks;
  }

  drawCurve(pen, curve, top) {
    const peaks = this.peaksByPixel(this.steps[curve.field]);
    const highest = Math.max(0, ...peaks);
    const baseline = top + CURVE_HEIGHT;
    pen.fillStyle = TEXT_COLOUR;
    pen.fillText(curve.name, 0, top + 4);
    pen.fillText(`up to ${curve.format(highest)}`, 0, top + 18);
    pen.fillRect(LABEL_WIDTH, baseline, this.width - LABEL_WIDTH, 0.5);
    if (highest === 0) return;
    pen.fillStyle = CURVE_COLOUR;
    peaks.forEach((peak, pixel) => pen.fillRect(LABEL_WIDTH + pixel, baseline, 1, (-CURVE_HEIGHT * peak) / highest));
  }

  drawAxis(pen) {
    // Ticks are 1, 2 or 5 times a power of ten apart.
    const shortestInterval = TICK_SPACING * this.secondsPerPixel;
    const power = 10 ** Math.floor(Math.log10(shortestInterval));
    const interval = power * [1, 2, 5, 10].find(factor => factor * power >= shortestInterval);
    const top = this.height - AXIS_HEIGHT - GAP;
    const lastX = this.width - 30; // Leaves room for the last tick's label.
    pen.fillStyle = TEXT_COLOUR;
    for (let tick = Math.ceil(view.from / interval); this.xOf(tick * interval) < lastX; tick++) {
      const time = tick * interval;
      pen.fillRect(this.xOf(time), top, 1, 5);
      pen.fillText(`${Number(time.toFixed(6))} s`, this.xOf(time), top + 8);
    }
  }
}

function addLegend() {
  const header = document.querySelector("header");
  for (const { name, colour } of [...KINDS, IDLE]) {
    const entry = header.insertBefore(document.createElement("span"), header.lastElementChild);
    addElement("i", entry).style.background = colour;
    entry.append(name);
  }
}

function drawPanels() {
  panels.forEach(panel => panel.draw());
}

const view = new View();
const panels = PANELS.map(data => new Panel(data));
addLegend();
drawPanels();
addEventListener("resize", () => view.show(view.from, view.to));
