"use strict";
// Shows the blocks that the URL's fragment selects. Python computes and formats every number.

const COMPARISON_FILTERS = ["dataset", "backbone", "shift", "protocol"];
const MAX_NUMBERED_COLUMNS = 32; // a wider matrix shows colors alone
const MAX_HORIZONTAL_HEADINGS = 8;
const EXPORT_EXTENSIONS = { latex: "tex", csv: "csv", markdown: "md" };
const ARROW_STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

const selectOne = (selector, root = document) => root.querySelector(selector);
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];

const controls = Object.fromEntries(selectAll("select[name]").map((select) => [select.name, select]));
const comparisonOptions = [...controls.comparison.options];
const defaultState = Object.fromEntries(selectAll("option[selected]").map((option) => [option.parentNode.name, option.value]));
const allowedValues = Object.fromEntries(
  Object.entries(controls).map(([name, select]) => [name, [...select.options].map((option) => option.value)]),
);
let pageData;

async function readPageData() {
  const bytes = Uint8Array.from(atob(selectOne("#data").content.textContent), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Read the state from the URL, which is its only store. An unknown value gives the default. */
function readState() {
  const entries = [...new URLSearchParams(location.hash.slice(1))];
  const isAllowed = ([name, value]) => Object.hasOwn(allowedValues, name) && allowedValues[name].includes(value);
  return { ...defaultState, ...Object.fromEntries(entries.filter(isAllowed)) };
}

function updateState(changes) {
  const entries = Object.entries({ ...readState(), ...changes }).filter(([name, value]) => value !== defaultState[name]);
  const fragment = `#${new URLSearchParams(entries)}`;
  if (fragment !== (location.hash || "#")) history.pushState(null, "", fragment);
  renderState();
}

function renderState() {
  const state = readState();
  const options = comparisonOptions.filter((option) =>
    COMPARISON_FILTERS.every((name) => !state[name] || option.dataset[name] === state[name]),
  );
  const visibleIds = new Set(options.map((option) => option.value));
  if (!visibleIds.has(state.comparison)) state.comparison = options[0]?.value;
  controls.comparison.replaceChildren(...options);
  for (const [name, select] of Object.entries(controls)) select.value = state[name];
  selectOne("#no-match").hidden = options.length > 0;

  const layout = pageData.layouts[state.metric];
  const blocksBySlot = { ...layout.study, ...layout.comparisons[state.comparison] };
  for (const slot of selectAll("[data-slot]")) renderSlot(slot, blocksBySlot[slot.dataset.slot] ?? []);
  filterElements(state, visibleIds);
  for (const matrix of selectAll(".matrix")) filterMatrixColumns(matrix, visibleIds, state.comparison);
  for (const section of selectAll("section:has([data-slot])")) {
    section.hidden = !selectOne("[data-slot] > :not([hidden])", section);
    for (const link of selectAll(`nav [href="#${section.id}"]`)) link.hidden = section.hidden;
  }
}

/** Show the blocks `indices`, each one element, in `slot`. A block that it already has keeps its layout and state. */
function renderSlot(slot, indices) {
  const shownIndices = slot.dataset.blocks ? slot.dataset.blocks.split(",").map(Number) : [];
  [...slot.children].forEach((element, position) => indices.includes(shownIndices[position]) || element.remove());
  indices.forEach((index, position) => {
    if (shownIndices.includes(index)) return;
    const block = Object.assign(document.createElement("template"), { innerHTML: pageData.blocks[index] });
    slot.insertBefore(block.content.firstElementChild, slot.children[position] ?? null);
  });
  slot.dataset.blocks = indices.join();
}

function filterElements(state, visibleIds) {
  const isOtherMethod = ({ dataset }) => Boolean(state.method && dataset.method && dataset.method !== state.method);
  for (const element of selectAll("tr[data-method], details[data-method]")) {
    element.hidden = isOtherMethod(element) || element.dataset.epochs?.split(" ").includes(state.epochs) === false;
  }
  for (const layer of selectAll("g[data-method]")) layer.classList.toggle("dimmed", isOtherMethod(layer));
  for (const card of selectAll("[data-comparisons]")) {
    const ids = card.dataset.comparisons.split(" ");
    card.hidden = !ids.some((id) => visibleIds.has(id));
    if (card.matches("details")) card.open = ids.includes(state.comparison);
  }
  for (const note of selectAll(".filter-note")) note.hidden = !selectOne(":is(tr, details)[hidden]", note.parentNode);
}

function filterMatrixColumns(matrix, visibleIds, selectedId) {
  const headings = selectAll("[data-comparison]", matrix);
  const isVisible = headings.map((heading) => visibleIds.has(heading.dataset.comparison));
  for (const row of [headings[0].parentNode, ...matrix.tBodies[0].rows]) {
    [...row.cells].slice(-headings.length).forEach((cell, index) => cell.toggleAttribute("hidden", !isVisible[index]));
  }
  for (const heading of headings) heading.classList.toggle("selected", heading.dataset.comparison === selectedId);
  for (const group of selectAll("[data-group]", matrix)) {
    const columnCount = group.dataset.group.split(" ").filter((id) => visibleIds.has(id)).length;
    group.hidden = columnCount === 0;
    group.colSpan = columnCount || 1;
  }
  const columnCount = isVisible.filter(Boolean).length;
  selectOne(".dense-key").hidden = !matrix.classList.toggle("dense", columnCount > MAX_NUMBERED_COLUMNS);
  matrix.classList.toggle("vertical", columnCount > MAX_HORIZONTAL_HEADINGS);
  setTabStop(matrix, selectOne("tr:not([hidden]) > td:not([hidden]) > a", matrix));
}

/** Make `link` the only link of `matrix` that Tab reaches. The arrow keys reach the others. */
function setTabStop(matrix, link) {
  for (const other of selectAll("a[tabindex='0']", matrix)) if (other !== link) other.tabIndex = -1;
  if (link) link.tabIndex = 0;
}

function moveMatrixFocus(link, [rowStep, columnStep]) {
  const matrix = link.closest("table");
  let [rowIndex, columnIndex] = [link.closest("tr").sectionRowIndex, link.parentNode.cellIndex];
  let cell;
  while ((cell = matrix.tBodies[0].rows[(rowIndex += rowStep)]?.cells[(columnIndex += columnStep)])) {
    const target = selectOne("a", cell);
    if (target && cell.checkVisibility()) {
      setTabStop(matrix, target); // first, since a dense matrix displays no other link
      target.focus();
      return;
    }
  }
}

/** Scroll `element` out from under the fixed bar, and from under its table's fixed header and first column. */
function revealElement(element) {
  const container = element.parentNode.closest?.(".scroll");
  if (container) {
    const table = selectOne("table", container);
    container.style.scrollPaddingLeft = element.closest("tr > :first-child") ? 0 : `${table.rows[0].cells[0].offsetWidth + 4}px`;
    container.style.scrollPaddingTop = element.closest("thead") ? 0 : `${table.tHead.offsetHeight + 4}px`;
  }
  if (!element.closest(".toolbar, dialog")) element.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function showSection(section) {
  section.scrollIntoView();
  section.focus({ preventScroll: true });
}

function sortTable(heading) {
  const table = heading.closest("table");
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of selectAll("[aria-sort]", table)) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const getText = (row) => row.cells[heading.cellIndex].textContent;
  const getNumber = (row) => parseFloat(getText(row));
  const compareTexts = (a, b) => sign * getText(a).localeCompare(getText(b), "en", { numeric: true });
  // A row without a number sorts last in either direction.
  const compareNumbers = (a, b) => isNaN(getNumber(a)) - isNaN(getNumber(b)) || sign * (getNumber(a) - getNumber(b)) || 0;
  const body = table.tBodies[0];
  body.append(...[...body.rows].sort(heading.classList.contains("text") ? compareTexts : compareNumbers));
}

function downloadFile(name, content) {
  const url = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

function readExport(button) {
  const group = button.closest(".export");
  const svg = selectOne("svg", group.closest("figure") ?? group);
  if (svg) return { name: `${group.dataset.name}.svg`, content: new XMLSerializer().serializeToString(svg) };
  const format = selectOne("select", group).value;
  return { name: `${group.dataset.name}.${EXPORT_EXTENSIONS[format]}`, content: group.dataset[format] };
}

async function copyExport(button) {
  const status = selectOne("[role=status]", button.parentNode);
  try {
    await navigator.clipboard.writeText(readExport(button).content);
    status.textContent = "Copied";
  } catch {
    status.textContent = "The browser denied clipboard access. Use Download.";
  }
  button.addEventListener("blur", () => (status.textContent = ""), { once: true });
}

function enlargeExample(button) {
  const dialog = selectOne("dialog");
  const parts = [selectOne("h4", button.parentNode), selectOne(".legend", button.closest(".gallery"))].map((part) => part.cloneNode(true));
  const tiles = Object.assign(document.createElement("div"), { className: "tiles", innerHTML: button.innerHTML });
  tiles.style.cssText = button.style.cssText;
  selectOne("div", dialog).replaceChildren(...parts, tiles);
  dialog.showModal();
}

const CLICK_HANDLERS = {
  "nav a, a.section-link": (link) => showSection(selectOne(link.hash)),
  ".matrix td[title]": (cell) => {
    updateState({ comparison: new URLSearchParams(selectOne("a", cell).hash.slice(1)).get("comparison") });
    showSection(selectOne("#comparison"));
  },
  ".reset": () => updateState(defaultState),
  ".sort": (button) => sortTable(button.parentNode),
  ".copy": copyExport,
  ".download": (button) => {
    const { name, content } = readExport(button);
    downloadFile(name, content);
  },
  "button.tiles": enlargeExample,
  "dialog .close": () => selectOne("dialog").close(),
};

function addEventListeners() {
  document.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    for (const [selector, handleClick] of Object.entries(CLICK_HANDLERS)) {
      const element = event.target.closest(selector);
      if (element) {
        event.preventDefault();
        handleClick(element);
      }
    }
  });
  document.addEventListener("change", ({ target }) => target.name && updateState({ [target.name]: target.value }));
  document.addEventListener("keydown", (event) => {
    if (event.target.matches(".matrix a") && ARROW_STEPS[event.key] && !event.altKey && !event.metaKey) {
      event.preventDefault();
      moveMatrixFocus(event.target, ARROW_STEPS[event.key]);
    }
  });
  document.addEventListener("focusin", ({ target }) => target.matches(":not(section):focus-visible") && revealElement(target));
  // A browser restores form controls after loading, so `pageshow` renders again.
  for (const type of ["hashchange", "popstate", "pageshow"]) addEventListener(type, renderState);

  // A printed page must show the content of every <details> element.
  let closedDetails = [];
  addEventListener("beforeprint", () => {
    closedDetails = selectAll("details:not([open])");
    for (const details of closedDetails) details.open = true;
  });
  addEventListener("afterprint", () => closedDetails.forEach((details) => (details.open = false)));
}

const toolbar = selectOne(".toolbar");
new ResizeObserver(() => document.documentElement.style.setProperty("--toolbar-height", `${toolbar.offsetHeight}px`)).observe(toolbar);
const narrowScreen = matchMedia("(max-width: 44rem)");
narrowScreen.onchange = () => (selectOne(".filters").open = !narrowScreen.matches);
narrowScreen.onchange();

readPageData().then((data) => {
  pageData = data;
  addEventListeners();
  renderState();
  document.body.dataset.ready = "true";
  if (new URLSearchParams(location.hash.slice(1)).has("comparison") && !scrollY) selectOne("#comparison").scrollIntoView();
});
