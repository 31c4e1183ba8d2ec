// A panel shows one run on a canvas: its bands, its curves and the time axis.

// Sizes in pixels.
const LABEL_WIDTH = 136;
const GAP = 6;
const AXIS_HEIGHT = 20;
const TICK_SPACING = 90;
const MIN_TICK_INTERVALS = 6; // In a narrow window, ticks come closer.
const SCROLL_MARGIN = 40; // Around the selected request's bars.
const CURVE_HEIGHTS = [14, 56];
const DRAG_DISTANCE = 3; // Less than this is a click.
// Shares of a panel's height. The slots get what is left.
const CURVE_SHARE = 0.08;
const QUEUE_SHARE = 0.2;

class Panel {
  #pointer = null; // The pointer's latest event, while the pointer is over the canvas.

  constructor(run, view, parent) {
    this.run = run;
    this.view = view;
    const names = run.lanes.failures.length ? ["failures", "queue", "slots"] : ["queue", "slots"];
    this.bands = names.map(name => new Band(run, name));
    this.curves = curvesOf(run);

    const { title, start, end, generated } = run.data;
    const rate = generated && generated / (end - start);
    const summary = `${countInWords(run.requests)} in ${formatDuration(end - start)}`;
    this.heading = addElement("h2", parent);
    addElement("b", this.heading, `${run.prefix} ${title}`.trim()).title = title;
    addElement("span", this.heading, `${summary}, ${formatCount(Math.round(rate))} tokens/s`);
    this.canvas = addElement("canvas", parent);
    this.canvas.setAttribute("role", "img");
    this.canvas.setAttribute("aria-label", `Timeline of ${title}. The table of requests has its figures.`);
    this.tooltip = document.getElementById("tooltip");
    this.listen();
  }

  listen() {
    const on = (type, handle) => this.canvas.addEventListener(type, handle, { passive: false });
    let pressedAt = 0;
    on("wheel", event => this.view.handleWheel(event, this.scale.timeAt(Math.max(LABEL_WIDTH, event.offsetX))));
    on("pointerdown", event => (pressedAt = event.clientX));
    on("pointermove", event => {
      this.#pointer = event;
      if (event.buttons) this.view.pan(-event.movementX * this.scale.secondsPerPixel);
      else this.updateTooltip();
    });
    on("pointerleave", () => {
      this.#pointer = null;
      this.tooltip.hidden = true;
    });
    on("click", event => {
      if (Math.abs(event.clientX - pressedAt) < DRAG_DISTANCE) this.selectAt(event.offsetX, event.offsetY);
    });
    on("dblclick", () => this.view.showAll());
  }

  // `mostLanes` has, for each band, the most lanes that any run has in it.
  layOut(mostHeight, mostLanes) {
    const curveHeight = clamp(Math.floor(CURVE_SHARE * mostHeight), ...CURVE_HEIGHTS);
    const failuresHeight = mostLanes.failures ? LINE_HEIGHT + GAP : 0;
    let slotsHeight = mostHeight - this.curves.length * (curveHeight + GAP) - AXIS_HEIGHT - failuresHeight - GAP;
    slotsHeight -= OUTLINE_WIDTH;
    let top = OUTLINE_WIDTH;
    for (const band of this.bands) {
      const height = band.name === "slots" ? slotsHeight : QUEUE_SHARE * mostHeight;
      band.layOut(top, Math.max(LINE_HEIGHT, Math.floor(height)), Math.max(1, mostLanes[band.name]));
      if (band.name === "queue") slotsHeight -= band.tallest + GAP;
      top = band.bottom + GAP;
    }
    for (const curve of this.curves) {
      curve.top = top;
      curve.bottom = top + curveHeight;
      top = curve.bottom + GAP;
    }
    this.axisTop = top - GAP;
    this.height = this.axisTop + AXIS_HEIGHT;
    this.canvas.style.height = `${this.height}px`;
  }

  // Returns the highest value that each curve has in view.
  measure() {
    this.scale = new Scale(this.view, LABEL_WIDTH, Math.max(LABEL_WIDTH + 1, this.canvas.clientWidth));
    return this.curves.map(curve => curve.findPeaks(this.scale));
  }

  draw(colours, highest) {
    this.canvas.width = this.scale.right * devicePixelRatio;
    this.canvas.height = this.height * devicePixelRatio;
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "top";
    const selected = this.view.selected?.run === this.run && this.view.selected;
    if (selected) {
      const { left, right } = this.scale.pixelsOf(selected.start, selected.end);
      pen.fillStyle = colours.chosen;
      pen.fillRect(left, 0, right - left, this.axisTop);
    }
    this.bands.forEach(band => band.draw(pen, this.scale, colours));
    if (selected) this.bands.forEach(band => band.drawSelected(pen, this.scale, colours, selected));
    this.curves.forEach((curve, index) => curve.draw(pen, this.scale, colours, highest[index]));
    this.drawAxis(pen, colours);
  }

  drawAxis(pen, colours) {
    // Ticks are 1, 2 or 5 times a power of ten apart.
    const scale = this.scale;
    const spacing = Math.min(TICK_SPACING, (scale.right - scale.left) / MIN_TICK_INTERVALS);
    const shortestInterval = spacing * scale.secondsPerPixel;
    const power = 10 ** Math.floor(Math.log10(shortestInterval));
    const interval = power * [1, 2, 5, 10].find(factor => factor * power >= shortestInterval);
    let labelledUntil = 0;
    pen.fillStyle = colours.muted;
    for (let tick = Math.ceil(scale.from / interval); scale.xOf(tick * interval) < scale.right; tick++) {
      const x = Math.round(scale.xOf(tick * interval));
      pen.fillRect(x, this.axisTop, 1, 5);
      const label = `${Number((tick * interval).toFixed(6))} s`;
      const labelEnd = x + pen.measureText(label).width;
      if (x < labelledUntil || labelEnd > scale.right) continue;
      pen.fillText(label, x, this.axisTop + 8);
      labelledUntil = labelEnd + GAP;
    }
  }

  // Scrolls the page as little as will put the request's bars above `bottom`. If they do not all fit, show its slot.
  scrollTo(request, bottom) {
    const canvasTop = this.canvas.getBoundingClientRect().top;
    const tops = this.bands.flatMap(band => band.barsOf(request)).map(({ top }) => canvasTop + top);
    if (!tops.length) tops.push(canvasTop);
    const highest = tops.reduce((a, b) => Math.min(a, b)) - SCROLL_MARGIN;
    const lowest = tops.reduce((a, b) => Math.max(a, b)) + SCROLL_MARGIN;
    scrollBy(0, Math.max(lowest - bottom, Math.min(0, highest)));
  }

  selectAt(x, y) {
    const bar = this.bands.find(band => y < band.bottom)?.barAt(Math.floor(x), y, this.scale);
    this.view.select(bar ? this.run.requests[bar.request] : null);
  }

  // The tooltip describes what is under the pointer, so it must follow both the pointer and the view.
  updateTooltip() {
    if (!this.#pointer) return;
    const { tooltip } = this;
    const { clientX, clientY } = this.#pointer;
    const box = this.canvas.getBoundingClientRect();
    const x = Math.floor(clientX - box.left);
    const y = clientY - box.top;
    const band = this.bands.find(each => y < each.bottom);
    const curve = (!band && this.curves.find(each => y <= each.bottom)) || this.curves.at(-1);
    const lines = [`at ${this.scale.timeAt(x).toFixed(3)} s`, ...(band?.describe(x, y, this.scale) ?? [])];
    tooltip.textContent = [...lines, ...curve.describe(x)].join("\n");
    tooltip.hidden = x < LABEL_WIDTH;
    tooltip.style.left = `${Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
    tooltip.style.top = `${Math.min(clientY + 14, innerHeight - tooltip.offsetHeight - 4)}px`;
  }
}
