// A band is a stack of lanes with bars in them: the queue, the slots, or the failures.
//
// Each pixel shows the bar that covers its middle, so areas are in proportion to time, however short the bars are.
// Bars that cover no pixel's middle are skipped, so a frame's cost depends on the window far more than on the log.

const MAX_LANE_HEIGHT = { failures: 10, queue: 10, slots: 28 };
const LINE_HEIGHT = 13;
const FAILURE_WIDTH = 3;
const OUTLINE_WIDTH = 2;

class Band {
  #laneOfBar = null;

  constructor(run, name) {
    this.run = run;
    this.name = name;
    this.lanes = run.lanes[name];
  }

  // Every run's lanes get the same height, which is set by the run with the most lanes. The least is 1 pixel.
  layOut(top, mostHeight, mostLanes) {
    this.top = top;
    this.stride = Math.max(1, Math.ceil(mostLanes / mostHeight));
    this.laneHeight = clamp(Math.floor((mostHeight * this.stride) / mostLanes), 1, MAX_LANE_HEIGHT[this.name]);
    const labelsHeight = this.labels.length * LINE_HEIGHT;
    const heightOf = lanes => Math.max(Math.ceil(lanes / this.stride) * this.laneHeight, labelsHeight);
    this.bottom = top + heightOf(this.lanes.length);
    this.tallest = heightOf(mostLanes);
  }

  get labels() {
    const { slots } = this.run.data;
    const used = this.lanes.length < slots ? `${this.lanes.length} of ${slots}` : this.lanes.length;
    const label = { failures: "refused or failed", queue: "waiting", slots: `${used} slots` }[this.name];
    return this.stride > 1 ? [label, `1 lane in ${this.stride} is drawn`] : [label];
  }

  // What is drawn in a lane, from the left: each bar's index and its pixels.
  *visibleBars(lane, scale) {
    const { start, end } = this.run.bars;
    const endingFrom = (time, low) => firstIndex(low, lane.length, position => end[lane[position]] >= time);
    const lastTime = scale.timeAt(scale.right + 1);
    let painted = scale.left;
    let position = endingFrom(scale.from, 0);
    while (position < lane.length && start[lane[position]] < lastTime) {
      const bar = lane[position];
      const pixels = this.pixelsOf(bar, scale);
      const left = Math.max(pixels.left, painted);
      if (pixels.right > left) yield { bar, left, right: pixels.right };
      painted = Math.max(painted, pixels.right);
      position = endingFrom(scale.timeAt(painted + 0.5), position + 1);
    }
  }

  // A failure takes no time, so its mark has a fixed width.
  pixelsOf(bar, scale) {
    const edge = time => clamp(Math.round(scale.xOf(time)), scale.left, scale.right);
    const left = edge(this.run.bars.start[bar]);
    if (this.name !== "failures") return { left, right: edge(this.run.bars.end[bar]) };
    const right = Math.min(left + FAILURE_WIDTH, scale.right);
    return { left: right - FAILURE_WIDTH, right };
  }

  draw(pen, scale, colours) {
    pen.fillStyle = colours.muted;
    this.labels.forEach((label, line) => pen.fillText(label, 0, this.top + line * LINE_HEIGHT));
    const idle = scale.pixelsOf(this.run.data.start, this.run.data.end);
    for (let lane = 0; lane < this.lanes.length; lane += this.stride) {
      if (this.name === "slots") {
        pen.fillStyle = colours.idle;
        pen.fillRect(idle.left, this.topOf(lane), idle.right - idle.left, this.barHeight);
      }
      for (const { bar, left, right } of this.visibleBars(this.lanes[lane], scale)) {
        const seam = right - left > 6 ? 0.5 : 0;
        pen.fillStyle = this.colourOf(bar, colours);
        pen.fillRect(left, this.topOf(lane), right - left - seam, this.barHeight);
      }
    }
  }

  // The selected request is drawn last, with an outline, even if its bars are too short or its lane is skipped.
  drawSelected(pen, scale, colours, request) {
    const { start, end } = this.run.bars;
    const boxes = this.barsOf(request)
      .filter(({ bar }) => end[bar] >= scale.from && start[bar] <= scale.timeAt(scale.right))
      .map(({ bar, top }) => {
        const pixels = this.name === "failures" ? this.pixelsOf(bar, scale) : scale.pixelsOf(start[bar], end[bar]);
        return { bar, top, left: pixels.left, width: pixels.right - pixels.left };
      });
    const margin = OUTLINE_WIDTH;
    pen.fillStyle = colours.text;
    for (const { top, left, width } of boxes) {
      pen.fillRect(left - margin, top - margin, width + 2 * margin, this.barHeight + 2 * margin);
    }
    for (const { bar, top, left, width } of boxes) {
      pen.fillStyle = this.colourOf(bar, colours);
      pen.fillRect(left, top, width, this.barHeight);
    }
  }

  // The request's bars that lie in this band, each with the top of its lane.
  barsOf(request) {
    const laneOf = bar => this.laneOfBar.get(bar);
    const bars = indicesOf(this.run.bars, request).filter(bar => laneOf(bar) !== undefined);
    return bars.map(bar => ({ bar, top: this.topOf(laneOf(bar)) }));
  }

  // Made at the first selection, so that it does not delay the first picture of a large log.
  get laneOfBar() {
    if (!this.#laneOfBar) {
      this.#laneOfBar = new Map();
      this.lanes.forEach((bars, lane) => bars.forEach(bar => this.#laneOfBar.set(bar, lane)));
    }
    return this.#laneOfBar;
  }

  colourOf(bar, colours) {
    const request = this.run.requests[this.run.bars.request[bar]];
    const { name } = DATA.kinds[this.run.bars.kind[bar]];
    return colours[name === "decoding" && request.number % 2 === 0 ? "decoding_alternate" : name];
  }

  // A line is left between lanes, if it fits.
  get barHeight() {
    return this.laneHeight > 3 ? this.laneHeight - 1 : this.laneHeight;
  }

  topOf(lane) {
    return this.top + Math.floor(lane / this.stride) * this.laneHeight;
  }

  laneAt(y) {
    return Math.floor((y - this.top) / this.laneHeight) * this.stride;
  }

  // The bar that is drawn at this point, if there is one.
  barAt(x, y, scale) {
    const visible = [...this.visibleBars(this.lanes[this.laneAt(y)] ?? [], scale)];
    const found = visible.find(({ left, right }) => left <= x && x < right);
    return found && { ...rowOf(this.run.bars, found.bar), index: found.bar };
  }

  describe(x, y, scale) {
    const bar = this.barAt(x, y, scale);
    const place = this.name === "slots" && this.lanes[this.laneAt(y)] ? `slot ${this.laneAt(y)}: ` : "";
    if (!bar) return place ? [`${place}idle`] : [];
    const request = this.run.requests[bar.request];
    const lines = [`${place}request ${request.name} (${request.reason}) ${request.request_id}`];
    if (this.name === "failures") return lines;
    const waits = rowsOf(this.run.waits, request).filter(wait => wait.bar === bar.index);
    return [
      ...lines,
      `${DATA.kinds[bar.phase].label}: ${formatDuration(bar.end - bar.start)}`,
      ...waits.map(({ kind, seconds }) => `  for ${DATA.kinds[kind].label}: ${formatDuration(seconds)}`),
      `tokens: ${request.tokensInWords}`,
    ];
  }
}
