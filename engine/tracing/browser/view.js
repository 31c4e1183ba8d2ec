// What all panels show: a stretch of time, and the selected request. Also the wheel and the keys that move it.

const SHORTEST_VIEW_SECONDS = 1e-3;
const WHEEL_UNITS_PER_ZOOM = 400; // Scrolling this far zooms by a factor of e.
const KEY_ZOOM = 1.5;
const KEY_PAN_SHARE = 0.15;
const MARGIN_SHARE = 0.25; // When the view moves to a request, this share of its duration is added on each side.

function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

// The view sends "move" when its stretch of time changes, and "select" when the selected request changes.
class View extends EventTarget {
  from = 0;
  selected = null;

  constructor(totalSeconds) {
    super();
    this.totalSeconds = Math.max(SHORTEST_VIEW_SECONDS, totalSeconds);
    this.seconds = this.totalSeconds;
  }

  show(from, seconds) {
    this.seconds = clamp(seconds, SHORTEST_VIEW_SECONDS, this.totalSeconds);
    this.from = clamp(from, 0, this.totalSeconds - this.seconds);
    this.dispatchEvent(new Event("move"));
  }

  showAll() {
    this.show(0, this.totalSeconds);
  }

  pan(seconds) {
    this.show(this.from + seconds, this.seconds);
  }

  // The time `fixed` stays where it is.
  zoom(factor, fixed = this.from + this.seconds / 2) {
    const seconds = Math.max(SHORTEST_VIEW_SECONDS, factor * this.seconds);
    this.show(fixed - ((fixed - this.from) * seconds) / this.seconds, seconds);
  }

  select(request) {
    this.selected = request;
    this.dispatchEvent(new Event("select"));
  }

  // A refusal takes no time, so the view only moves to it.
  goTo(request) {
    const seconds = request.total ? (1 + 2 * MARGIN_SHARE) * request.total : this.seconds;
    this.show((request.start + request.end - seconds) / 2, seconds);
    this.select(request);
  }

  // While the whole run is shown, the wheel scrolls the page as far as that goes. With Ctrl it always zooms.
  handleWheel(event, time) {
    const roomBelow = document.documentElement.scrollHeight - innerHeight - scrollY;
    const canScroll = (event.deltaY > 0 ? roomBelow : scrollY) >= 1;
    if (canScroll && this.seconds === this.totalSeconds && !event.ctrlKey) return;
    event.preventDefault();
    this.zoom(Math.exp(event.deltaY / WHEEL_UNITS_PER_ZOOM), time);
  }

  handleKey(event) {
    const actions = {
      "+": () => this.zoom(1 / KEY_ZOOM),
      "=": () => this.zoom(1 / KEY_ZOOM),
      "-": () => this.zoom(KEY_ZOOM),
      ArrowLeft: () => this.pan(-KEY_PAN_SHARE * this.seconds),
      ArrowRight: () => this.pan(KEY_PAN_SHARE * this.seconds),
      0: () => this.showAll(),
    };
    actions[event.key]?.();
  }
}

// The view on a canvas: which pixel a time falls on.
class Scale {
  constructor(view, left, right) {
    this.from = view.from;
    this.left = left;
    this.right = right;
    this.secondsPerPixel = view.seconds / (right - left);
  }

  xOf(time) {
    return this.left + (time - this.from) / this.secondsPerPixel;
  }

  timeAt(x) {
    return this.from + (x - this.left) * this.secondsPerPixel;
  }

  // The pixels that something from `start` to `end` is drawn on. There is always at least one pixel.
  pixelsOf(start, end) {
    const left = clamp(Math.floor(this.xOf(start)), this.left, this.right - 1);
    return { left, right: clamp(Math.floor(this.xOf(end)), left + 1, this.right) };
  }
}
