// One run's tables, as page.py packs them in DATA, and its requests.

const ARRAY_TYPES = { float64: Float64Array, float32: Float32Array, uint32: Uint32Array, uint8: Uint8Array };

function unpack([type, base64]) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new ARRAY_TYPES[type](bytes.buffer);
}

function mapValues(object, change) {
  return Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));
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

function rowOf(table, index) {
  return mapValues(table, column => column[index]);
}

// Where a request's rows are, in a table that is in the order of the requests.
function indicesOf(table, request) {
  const indices = [];
  let index = firstIndex(0, table.request.length, each => table.request[each] >= request.index);
  while (table.request[index] === request.index) indices.push(index++);
  return indices;
}

function rowsOf(table, request) {
  return indicesOf(table, request).map(index => rowOf(table, index));
}

// A refusal is listed among the requests, but is counted apart from them, as in the summary of `chairlift trace`.
function countInWords(requests) {
  const refusals = requests.filter(request => request.wasRefused).length;
  const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
  return counted(requests.length - refusals, "request") + (refusals ? ` and ${counted(refusals, "refusal")}` : "");
}

class Run {
  constructor(data, position) {
    this.data = data;
    this.prefix = DATA.runs.length > 1 ? `${position + 1}:` : "";
    this.bars = mapValues(data.bars, unpack);
    this.waits = mapValues(data.waits, unpack);
    this.steps = mapValues(data.steps, unpack);
    this.queue = mapValues(data.queue, unpack);
    this.lanes = mapValues(data.lanes, lanes => lanes.map(unpack));
    const columns = Object.entries({ ...mapValues(data.requests, unpack), ...data.texts });
    this.requests = data.texts.reason.map((_, index) => new TracedRequest(this, index, columns));
    this.waits.request.forEach((request, index) => (this.requests[request].waited += this.waits.seconds[index]));
  }
}

class TracedRequest {
  waited = 0;

  constructor(run, index, columns) {
    this.run = run;
    this.index = index;
    for (const [name, column] of columns) this[name] = column[index];
  }

  // A request that was refused at once has no number.
  get wasRefused() {
    return Number.isNaN(this.number);
  }

  get name() {
    return this.wasRefused ? "refused" : `${this.run.prefix}${this.number}`;
  }

  get total() {
    return this.end - this.start;
  }

  get tokensInWords() {
    if (Number.isNaN(this.promptTokens)) return "none counted";
    const output = Number.isNaN(this.outputTokens) ? "not ended in this log" : `${formatCount(this.outputTokens)} out`;
    return `${formatCount(this.promptTokens)} in (${formatCount(this.cachedTokens)} cached), ${output}`;
  }

  // Whether the text is the request's number or response id. An older log has only the number inside such an id.
  isCalled(text) {
    if (text === this.name || text === String(this.number)) return true;
    return this.response_id ? text.endsWith(this.response_id) : text.includes(`-${this.number}-`);
  }

  mentions(text) {
    return [this.request_id, this.key, this.reason].some(field => field.toLowerCase().includes(text));
  }
}
