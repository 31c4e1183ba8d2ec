// A curve shows, in each column of pixels, the highest of the values that fall there. Hovering describes that same value.

class Curve {
  // `table` has the start and the end of each value, in order of time.
  constructor({ name, table, field, format, describeRow }) {
    Object.assign(this, { name, table, format, describeRow });
    this.values = table[field];
  }

  // Sets `peaks`, the index of each pixel's value, and returns the highest of them.
  findPeaks(scale) {
    const { start, end } = this.table;
    const lastTime = scale.timeAt(scale.right);
    this.peaks = new Array(scale.right);
    let highest = 0;
    const first = firstIndex(0, end.length, index => end[index] > scale.from);
    for (let index = first; index < end.length && start[index] < lastTime; index++) {
      const value = this.values[index];
      const { left, right } = scale.pixelsOf(start[index], end[index]);
      for (let x = left; x < right; x++) {
        if (this.peaks[x] === undefined || value > this.values[this.peaks[x]]) this.peaks[x] = index;
      }
      highest = Math.max(highest, value);
    }
    return highest;
  }

  // `highest` is the peak over all runs, so that they share one scale.
  draw(pen, scale, colours, highest) {
    const textTop = this.bottom - LINE_HEIGHT;
    pen.fillStyle = colours.muted;
    pen.fillText(this.name, 0, textTop);
    pen.textAlign = "right";
    pen.fillText(`≤ ${this.format(highest)}`, scale.left - 8, textTop);
    pen.textAlign = "left";
    pen.fillStyle = colours.line;
    pen.fillRect(scale.left, this.bottom, scale.right - scale.left, 1);
    pen.fillStyle = colours.curve;
    const pixelsPerUnit = highest && (this.bottom - this.top) / highest;
    this.peaks.forEach((index, x) => pen.fillRect(x, this.bottom, 1, -pixelsPerUnit * this.values[index]));
  }

  describe(x) {
    return this.peaks[x] === undefined ? [] : this.describeRow(rowOf(this.table, this.peaks[x]));
  }
}

function curvesOf(run) {
  const { cacheSize } = run.data; // The size is unknown if the log's start is missing.
  const shareOfCache = tokens => (cacheSize ? ` (${formatShare(tokens / cacheSize)})` : "");
  const describeStep = step => [
    `step of ${formatDuration(step.seconds)}: ${step.rows} rows, ${formatCount(step.tokens)} tokens`,
    ...(step.drafted ? [`${step.accepted_tokens} of ${step.drafted} draft tokens accepted`] : []),
    `${formatCount(step.held_slots)} cache tokens held${shareOfCache(step.held_slots)}`,
  ];
  const queue = { table: run.queue, describeRow: ({ length }) => [`${formatCount(length)} waiting`] };
  const steps = { table: run.steps, describeRow: describeStep };
  return [
    new Curve({ name: "queue", field: "length", format: formatCount, ...queue }),
    new Curve({ name: "KV cache", field: "held_slots", format: formatCount, ...steps }),
    new Curve({ name: "step time", field: "seconds", format: formatDuration, ...steps }),
  ];
}
