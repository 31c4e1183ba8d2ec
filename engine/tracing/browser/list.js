// The table of requests, which can be searched and sorted. ↑ and ↓ move through it.

const MAX_LISTED = 200;
const COLUMNS = [
  { title: "request", field: "start", order: "ascending" },
  { title: "outcome", field: "reason", order: "ascending", format: reason => reason },
  { title: "waited", field: "waited", order: "descending", format: formatDuration },
  { title: "1st token", field: "firstToken", order: "descending", format: formatDuration },
  { title: "total", field: "total", order: "descending", format: formatDuration },
];

class RequestList {
  #search = document.getElementById("search");
  #body = document.querySelector("#list tbody");
  #listed = [];

  constructor(requests, view) {
    this.requests = requests;
    this.view = view;
    const headers = COLUMNS.map(column => this.addHeader(column));
    headers.at(-1).firstChild.click();
    this.#search.addEventListener("input", () => this.fill());
    this.#search.addEventListener("keydown", event => {
      if (event.key === "Enter" || event.key === "ArrowDown") this.moveTo(0, event);
    });
    view.addEventListener("select", () => this.markSelected());
  }

  focusSearch() {
    this.#search.focus();
    this.#search.select();
  }

  clearSearch() {
    this.#search.value = "";
    this.#search.blur();
    this.fill();
  }

  addHeader(column) {
    const header = addElement("th", document.querySelector("#list thead tr"));
    addElement("button", header, column.title).addEventListener("click", () => {
      const reverse = column.order === "ascending" ? "descending" : "ascending";
      const order = header.getAttribute("aria-sort") === column.order ? reverse : column.order;
      document.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", order);
      this.sort(column.field, order === "ascending" ? 1 : -1);
    });
    return header;
  }

  // Values that are missing from the log come last, in either sort order.
  sort(field, sign) {
    const known = this.requests.filter(request => !Number.isNaN(request[field]));
    const unknown = this.requests.filter(request => Number.isNaN(request[field]));
    known.sort((a, b) => (a[field] === b[field] ? 0 : a[field] < b[field] ? -sign : sign));
    this.requests = known.concat(unknown);
    this.fill();
  }

  // The requests that have the text as their name come before those that only mention it.
  matches() {
    const text = this.#search.value.trim().toLowerCase();
    if (!text) return this.requests;
    const called = this.requests.filter(request => request.isCalled(text));
    return [...new Set(called.concat(this.requests.filter(request => request.mentions(text))))];
  }

  fill() {
    const matches = this.matches();
    this.#listed = matches.slice(0, MAX_LISTED);
    const all = countInWords(this.requests);
    const count = matches === this.requests ? all : `${formatCount(matches.length)} found among ${all}`;
    const cut = matches.length > MAX_LISTED ? `. The first ${MAX_LISTED} are listed` : "";
    document.getElementById("count").textContent = count + cut;
    this.#body.replaceChildren();
    this.#listed.forEach((request, position) => this.addRow(request, position));
    this.markSelected();
  }

  addRow(request, position) {
    const row = addElement("tr", this.#body);
    const button = addElement("button", addElement("td", row), `${request.name} `);
    addElement("small", button, request.request_id || request.key);
    button.tabIndex = position === 0 ? 0 : -1; // Tab enters the table once, and the arrows move in it.
    for (const { field, format } of COLUMNS.slice(1)) addElement("td", row, format(request[field]));
    row.addEventListener("click", event => this.moveTo(position, event));
    row.addEventListener("keydown", event => {
      if (event.key === "ArrowDown") this.moveTo(position + 1, event);
      if (event.key === "ArrowUp") this.moveTo(position - 1, event);
    });
  }

  moveTo(position, event) {
    event.preventDefault();
    if (!this.#listed[position]) return;
    // The focus scrolls the page to the row. The selection comes second, because it scrolls to the request's bars.
    this.#body.rows[position].querySelector("button").focus();
    this.view.goTo(this.#listed[position]);
  }

  markSelected() {
    this.#body.querySelector("[aria-current]")?.removeAttribute("aria-current");
    this.#body.rows[this.#listed.indexOf(this.view.selected)]?.setAttribute("aria-current", "true");
  }
}
