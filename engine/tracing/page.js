// Draws PANELS, which page.py puts before this. Drawing skips whatever falls on a pixel that is already painted,
// so a frame's cost follows the window's size far more than the log's.

const KINDS = [
  ["prompt chunk", "#e8871e"], ["decoding", "#2a6fb0"], ["between chunks", "#f7d9b0"],
  ["waiting", "#9aa5b1"], ["preempted", "#c81e4b"], ["restart", "#7b3fb3"], ["idle slot", "#f0f2f5"],
];
const IDLE = KINDS.length - 1, DECODING = 1, OTHER_BLUE = "#5b9bd5", INK = "#616e7c";
const LEFT = 120, GAP = 8, CURVE_HEIGHT = 34, AXIS_HEIGHT = 18;
const FIELDS = 4; // A segment is start, end, kind, request. A request is number, prompt, cached, output.
const CURVES = [
  ["queue length", "waiting", value => value.toFixed(0)],
  ["cache tokens", "held_slots", value => value.toLocaleString("en")],
  ["step time", "seconds", value => duration(value)],
];

const whole = Math.max(1e-3, ...PANELS.map(panel => panel.seconds));
const view = { from: 0, to: whole };
const details = document.getElementById("details");

function unpack(text, Type) {
  const raw = atob(text), bytes = new Uint8Array(raw.length);
  for (let i = 0; i < raw.length; i++) bytes[i] = raw.charCodeAt(i);
  return new Type(bytes.buffer);
}

function duration(seconds) {
  return seconds < 1 ? `${+(seconds * 1e3).toPrecision(3)} ms` : `${+seconds.toFixed(2)} s`;
}

function element(tag, parent, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

// The first index from `low` whose value is above `time`.
function firstAfter(values, time, stride = 1, offset = 0, low = 0) {
  let high = values.length / stride;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle * stride + offset] > time) high = middle; else low = middle + 1;
  }
  return low;
}

class Panel {
  constructor(data) {
    this.data = data;
    this.requests = unpack(data.requests, Float64Array);
    this.ended = unpack(data.ended, Float64Array);
    this.steps = Object.fromEntries(Object.entries(data.steps).map(([key, text]) => [key, unpack(text, Float32Array)]));
    let top = 0;
    this.bands = [["waiting", data.queue, 64], ["slots", data.slots, 512]].map(([name, lanes, most]) => {
      const count = Math.max(1, lanes.length), laneHeight = Math.max(2, Math.min(16, Math.floor(most / count)));
      const band = { name, top, laneHeight, height: count * laneHeight, lanes: lanes.map(l => unpack(l, Float64Array)) };
      top += Math.max(band.height, 12) + GAP;
      return band;
    });
    this.curvesTop = top;
    this.height = top + CURVES.length * (CURVE_HEIGHT + GAP) + AXIS_HEIGHT;

    const main = document.querySelector("main"), rate = data.generated / Math.max(data.seconds, 1e-9);
    element("span", element("h2", main, data.title),
      `${this.requests.length / FIELDS} requests in ${duration(data.seconds)}, ${rate.toFixed(0)} tokens/s`);
    this.canvas = element("canvas", main);
    this.canvas.style.height = `${this.height}px`;
    this.canvas.addEventListener("wheel", event => this.zoom(event), { passive: false });
    this.canvas.addEventListener("pointermove", event => event.buttons ? this.pan(event) : this.hover(event));
    this.canvas.addEventListener("pointerleave", () => details.hidden = true);
    this.canvas.addEventListener("dblclick", () => show(0, whole));
  }

  get width() { return this.canvas.clientWidth; }
  x(time) { return LEFT + (time - view.from) / this.perPixel; }
  time(x) { return view.from + (x - LEFT) * this.perPixel; }

  zoom(event) {
    event.preventDefault();
    const at = this.time(Math.max(LEFT, event.offsetX)), span = view.to - view.from;
    const factor = Math.max(1e-3 / span, Math.exp(event.deltaY / 400));
    show(at - (at - view.from) * factor, at + (view.to - at) * factor);
  }

  pan(event) {
    const shift = event.movementX * this.perPixel;
    show(view.from - shift, view.to - shift);
  }

  hover(event) {
    const time = this.time(event.offsetX), lines = [];
    const band = this.bands.find(band => event.offsetY >= band.top && event.offsetY < band.top + band.height);
    const index = band && Math.floor((event.offsetY - band.top) / band.laneHeight), lane = band?.lanes[index];
    if (lane) {
      const at = firstAfter(lane, time, FIELDS, 1) * FIELDS, [start, end, kind, request] = lane.subarray(at, at + FIELDS);
      const place = band.name === "slots" ? `slot ${index}: ` : "";
      if (start <= time + this.perPixel) {
        const [number, prompt, cached, output] = this.requests.subarray(request * FIELDS);
        lines.push(`${place}request ${number}, ${KINDS[kind][0]} for ${duration(end - start)}`,
          `${prompt} prompt tokens (${cached} cached), ${output} out`);
      } else if (place) lines.push(`${place}idle`);
    }
    const step = firstAfter(this.ended, time), { seconds, rows, tokens, waiting, held_slots } = this.steps;
    if (this.ended[step] - seconds[step] <= time + this.perPixel) {
      const size = this.data.cacheSize ? ` of ${this.data.cacheSize}` : "";
      lines.push(`step of ${duration(seconds[step])}: ${rows[step]} rows, ${tokens[step]} tokens`,
        `${waiting[step]} waiting, ${held_slots[step]}${size} cache tokens held`);
    }
    details.textContent = [`at ${time.toFixed(3)} s`, ...lines].join("\n");
    details.hidden = event.offsetX < LEFT;
    details.style.left = `${Math.min(event.clientX + 14, innerWidth - details.offsetWidth - 20)}px`;
    details.style.top = `${Math.min(event.clientY + 14, innerHeight - details.offsetHeight - 4)}px`;
  }

  draw() {
    const width = this.width, pen = this.canvas.getContext("2d");
    this.perPixel = (view.to - view.from) / (width - LEFT);
    this.canvas.width = width * devicePixelRatio;
    this.canvas.height = this.height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "top";
    this.bands.forEach(band => this.drawBand(pen, band, width));
    CURVES.forEach((curve, i) => this.drawCurve(pen, curve, this.curvesTop + i * (CURVE_HEIGHT + GAP), width));
    this.drawAxis(pen, width);
  }

  drawBand(pen, band, width) {
    const height = band.laneHeight - (band.laneHeight > 3 ? 1 : 0);
    pen.fillStyle = INK;
    pen.fillText(band.name === "slots" ? `${band.lanes.length} slots` : band.name, 0, band.top);
    band.lanes.forEach((lane, index) => {
      const y = band.top + index * band.laneHeight;
      pen.fillStyle = KINDS[IDLE][1];
      if (band.name === "slots") pen.fillRect(LEFT, y, Math.max(0, this.x(this.data.seconds) - LEFT), height);
      for (let i = firstAfter(lane, view.from, FIELDS, 1); lane[i * FIELDS] < view.to;) {
        const at = i * FIELDS, kind = lane[at + 2], left = Math.max(LEFT, Math.round(this.x(lane[at])));
        const right = Math.max(left + 1, Math.min(width, Math.round(this.x(lane[at + 1]))));
        pen.fillStyle = kind === DECODING && lane[at + 3] % 2 ? OTHER_BLUE : KINDS[kind][1];
        pen.fillRect(left, y, right - left - (right - left > 6 ? 0.5 : 0), height);
        i = firstAfter(lane, this.time(right), FIELDS, 1, i + 1);
      }
    });
  }

  drawCurve(pen, [name, key, format], top, width) {
    const values = this.steps[key], peaks = new Float32Array(Math.max(0, width - LEFT));
    let step = firstAfter(this.ended, view.from);
    peaks.forEach((_, pixel) => {
      const until = this.time(LEFT + pixel + 1);
      for (; this.ended[step] - this.steps.seconds[step] < until; step++) {
        peaks[pixel] = Math.max(peaks[pixel], values[step]);
        if (this.ended[step] > until) break;
      }
    });
    const most = Math.max(0, ...peaks);
    pen.fillStyle = INK;
    pen.fillText(name, 0, top + 4);
    pen.fillText(`up to ${format(most)}`, 0, top + 18);
    pen.fillRect(LEFT, top + CURVE_HEIGHT, width - LEFT, 0.5);
    pen.fillStyle = "#7fa99b";
    peaks.forEach((peak, pixel) => pen.fillRect(LEFT + pixel, top + CURVE_HEIGHT, 1, -CURVE_HEIGHT * peak / (most || 1)));
  }

  drawAxis(pen, width) {
    const rough = 90 * this.perPixel, power = 10 ** Math.floor(Math.log10(rough));
    const spacing = power * [1, 2, 5, 10].find(factor => factor * power >= rough), y = this.height - AXIS_HEIGHT - GAP;
    pen.fillStyle = INK;
    for (let tick = Math.ceil(view.from / spacing); this.x(tick * spacing) < width - 30; tick++) {
      pen.fillRect(this.x(tick * spacing), y, 1, 5);
      pen.fillText(`${+(tick * spacing).toFixed(6)} s`, this.x(tick * spacing), y + 8);
    }
  }
}

let frame = 0;
function show(from, to) {
  const span = Math.min(whole, to - from);
  view.from = Math.max(0, Math.min(from, whole - span));
  view.to = view.from + span;
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => panels.forEach(panel => panel.draw()));
}

const header = document.querySelector("header");
for (const [name, colour] of KINDS) {
  const entry = header.insertBefore(document.createElement("span"), header.lastElementChild);
  element("i", entry).style.background = colour;
  entry.append(name);
}
const panels = PANELS.map(data => new Panel(data));
panels.forEach(panel => panel.draw());
addEventListener("resize", () => show(view.from, view.to));
