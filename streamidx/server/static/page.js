// The URL's query string is the whole state. Data enters the DOM only as text nodes and attribute values.

const PAGE_SIZE = 10;
// Characters of a document that are shown. Laying out more would freeze the tab.
const MAX_TEXT_LENGTH = 500_000;
const MAX_FIELD_LENGTH = 80;
const SYNTAX_EXAMPLES = [
  ["page fault", "Any of the words, the best matches first"],
  ['"out of memory"', "The exact phrase"],
  ["page AND fault", "Both words; also OR, and parentheses"],
  ["mutex -rcu", "One word and not the other"],
  ["alloc*", "Words with that prefix"],
  ["recieve~", "Words with a similar spelling"],
];

const main = document.querySelector("main");
const [queryInput, scoringSelect, statusLine, searchForm] = ["query", "scoring", "status", "search"].map((id) =>
  document.getElementById(id),
);
let indexInfo = null;
let renderController = null;

function createElement(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

function encodeParameters(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  return new URLSearchParams(pairs.filter(([name, value]) => value != null && (name === "id" || value !== "")));
}

function readState() {
  const parameters = new URLSearchParams(location.search);
  const page = Number.parseInt(parameters.get("page"));
  return {
    q: parameters.get("q") ?? "",
    where: parameters.getAll("where"),
    scoring: parameters.get("scoring"),
    page: page > 1 ? page : null,
    id: parameters.get("id"),
  };
}

const createLink = (state, ...children) => createElement("a", { href: `?${encodeParameters(state)}` }, ...children);
const createHeading = (text) => createElement("h2", {}, text);
const createList = (name, items) => createElement("ul", { class: name }, items.map((item) => createElement("li", {}, item)));
const formatNumber = (number) => number.toLocaleString("en");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatSize = (bytes) => (bytes < 2 ** 20 ? `${Math.ceil(bytes / 2 ** 10)} kB` : `${formatNumber(Math.round(bytes / 2 ** 20))} MB`);
const formatValue = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));
const listFields = (fields) => Object.entries(fields ?? {}).filter(([, value]) => value !== null);

function createDefinitions(pairs) {
  const createPair = ([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, formatValue(value))];
  return createElement("dl", {}, pairs.flatMap(createPair));
}

// Facets, suggestions and related documents can take longer than hits, or fail without them, so they are filled in later.
function createDeferred(promise) {
  const element = createElement("div", {});
  promise.catch((error) => [createElement("small", {}, error.message)]).then((children) => element.append(...children));
  return element;
}

function createColumns(content, sidebar) {
  return createElement("div", { class: "columns" }, createElement("div", {}, content), createElement("aside", {}, sidebar));
}

// JSON.parse would round an integer beyond 2^53, such as a 64-bit id in a kept column.
function preserveLargeInteger(_, value, context) {
  return Number.isInteger(value) && !Number.isSafeInteger(value) && context ? context.source : value;
}

async function fetchJson(endpoint, parameters, signal) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let response, body;
  try {
    response = await fetch(`api/${endpoint}?${encodeParameters(parameters)}`, { headers, signal });
    body = JSON.parse(await response.text(), preserveLargeInteger);
  } catch {
    throw new Error("The server did not answer. Check that streamidx serve is running.");
  }
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

function createSnippet({ snippet, snippet_highlights: ranges }) {
  const codePoints = Array.from(snippet); // the server's offsets are not in UTF-16 units
  const sliceText = (start, stop) => codePoints.slice(start, stop).join("");
  const children = ranges.flatMap(([start, stop], i) => [
    sliceText(ranges[i - 1]?.[1] ?? 0, start),
    createElement("mark", {}, sliceText(start, stop)),
  ]);
  return createElement("p", { dir: "auto" }, children, sliceText(ranges.at(-1)?.[1] ?? 0));
}

function createHits(hits, state) {
  const items = hits.map((hit) => {
    const fields = listFields(hit.fields).map(([name, value]) => `${name}: ${formatValue(value).slice(0, MAX_FIELD_LENGTH)}`);
    const details = createElement("small", {}, [`score ${hit.score.toFixed(3)}`, ...fields].join(" · "));
    return createElement("li", {}, createLink({ ...state, id: hit.id }, hit.id || "(empty id)"), createSnippet(hit), details);
  });
  return createElement("ol", { class: "hits" }, items);
}

function createFacets(facets, state) {
  return facets.flatMap(({ column, values }) => {
    const links = values.map(({ value, documents, where }) =>
      createLink(
        { ...state, page: null, where: [...new Set([...state.where, where])] },
        createElement("span", {}, formatValue(value) || "(empty)"),
        createElement("small", {}, formatNumber(documents)),
      ),
    );
    return [createHeading(column), createList("facet", links)];
  });
}

function createActiveFilters(state) {
  const links = state.where.map((condition) => {
    const link = createLink({ ...state, page: null, where: state.where.filter((other) => other !== condition) }, `${condition} ×`);
    link.setAttribute("aria-label", `Remove the filter ${condition}`);
    return link;
  });
  return links.length > 0 && createList("chips", links);
}

function createPager(state, total) {
  const page = state.page ?? 1;
  const pageCount = Math.ceil(total / PAGE_SIZE);
  const isAtLimit = page * PAGE_SIZE > indexInfo.limits.offset;
  return createElement(
    "nav",
    { "aria-label": "Pages" },
    page > 1 && createLink({ ...state, page: page - 1 }, "Previous"),
    `Page ${formatNumber(page)} of ${formatNumber(pageCount)}`,
    page < pageCount && (isAtLimit ? ". Narrow the search to see more." : createLink({ ...state, page: page + 1 }, "Next")),
  );
}

function createEmptyNotice(state, total) {
  if (total > 0) return createElement("p", {}, "This page has no results. ", createLink({ ...state, page: null }, "Go to the first page"));
  const advice = state.where.length ? "Remove a filter, or try other words." : "Check the spelling, or try other words or a prefix such as alloc*.";
  return createElement("p", {}, `No documents match. ${advice}`);
}

async function renderOverview(state, signal) {
  indexInfo = await fetchJson("info", {}, signal);
  const terms = indexInfo.commonest_terms.map(({ term }) => createLink({ ...state, q: term }, term));
  const content = [
    createElement("h1", {}, formatCount(indexInfo.documents, "document")),
    createElement("p", {}, `${formatCount(indexInfo.terms, "term")}, ${formatSize(indexInfo.bytes)} on disk`),
    createHeading("Most frequent terms"),
    createList("chips", terms),
    createHeading("How to search"),
    createDefinitions(SYNTAX_EXAMPLES),
  ];
  const sidebar = fetchJson("facets", {}, signal).then(({ facets }) => createFacets(facets, state));
  return { title: "", status: "", content, sidebar };
}

async function renderResults(state, signal) {
  const query = { q: state.q, where: state.where, scoring: state.scoring, syntax: true };
  const paging = { k: PAGE_SIZE, offset: ((state.page ?? 1) - 1) * PAGE_SIZE };
  const startTime = performance.now();
  const { total, hits } = await fetchJson("search", { ...query, ...paging, text: false }, signal);
  const status = `${formatCount(total, "result")} in ${Math.ceil(performance.now() - startTime)} ms`;
  const hint = fetchJson("suggest", { q: state.q }, signal).then(({ suggestion: q }) =>
    q ? [createElement("p", {}, "Did you mean ", createLink({ ...state, page: null, q }, q), "?")] : [],
  );
  const content = [
    createActiveFilters(state),
    createDeferred(hint),
    ...(hits.length ? [createHits(hits, state), createPager(state, total)] : [createEmptyNotice(state, total)]),
  ];
  const sidebar = fetchJson("facets", query, signal).then(({ facets }) => createFacets(facets, state));
  return { title: state.q, status, content, sidebar };
}

function createDocument({ id, text, ...fields }) {
  return [
    createElement("h1", {}, id),
    createDefinitions(listFields(fields)),
    createElement("div", { class: "text", dir: "auto" }, text?.slice(0, MAX_TEXT_LENGTH) ?? "The index does not store this document's text."),
    text?.length > MAX_TEXT_LENGTH && createElement("p", {}, "The text is truncated here. streamidx select exports all of it."),
  ];
}

async function renderDocument(state, signal) {
  const { id } = state;
  const { documents } = await fetchJson("documents", { id }, signal);
  const content = [createElement("p", {}, createLink({ ...state, id: null }, "Back to the results")), ...documents.flatMap(createDocument)];
  // Keywords and similar documents are defined for one row.
  if (documents.length > 1) return { title: id, status: `${formatCount(documents.length, "row")} have this id`, content, sidebar: [] };
  const similar = fetchJson("similar", { id, k: 5 }, signal).then(({ hits }) => [
    hits.length ? createHits(hits, state) : "No other document shares a term with this one.",
  ]);
  content.push(createHeading("Similar documents"), createDeferred(similar));
  const sidebar = fetchJson("keywords", { id }, signal).then(({ keywords }) => [
    createHeading("Keywords"),
    createList("chips", keywords.map(({ term }) => createLink({ q: term, scoring: state.scoring }, term))),
  ]);
  return { title: id, status: "", content, sidebar };
}

function createTokenForm() {
  const input = createElement("input", { type: "password", "aria-label": "Token", required: "", pattern: "\\s*[!-~]+\\s*" });
  const form = createElement("form", {}, input, createElement("button", {}, "Sign in"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    renderPage();
  });
  const problem = sessionStorage.getItem("token") ? "The token is incorrect." : "This server requires a token.";
  return [createElement("p", { role: "alert" }, `${problem} Ask the person who runs the server for it.`), form];
}

function renderError(error, state) {
  const advice = error.status < 500 ? "Edit the search and submit it again, or " : "Reload the page to try again, or ";
  const content = [
    createActiveFilters(state),
    createElement("div", { class: "error", role: "alert" }, error.message),
    createElement("p", {}, advice, createLink({}, "go to the overview"), "."),
  ];
  return { title: "Error", status: "", content: error.status === 401 ? createTokenForm() : content, sidebar: [] };
}

async function renderPage() {
  renderController?.abort();
  const { signal } = (renderController = new AbortController());
  const state = readState();
  queryInput.value = state.q;
  main.setAttribute("aria-busy", "true");
  let view;
  try {
    indexInfo ??= await fetchJson("info", {}, signal);
    scoringSelect.replaceChildren(...indexInfo.scorings.map((name) => new Option(name, name, false, name === state.scoring)));
    const renderView = state.id !== null ? renderDocument : state.q.trim() || state.where.length ? renderResults : renderOverview;
    view = await renderView(state, signal);
  } catch (error) {
    view = renderError(error, state);
  }
  const sidebar = createDeferred(Promise.resolve(view.sidebar));
  if (signal.aborted) return;
  document.title = view.title ? `${view.title} · streamidx` : "streamidx";
  statusLine.textContent = view.status;
  main.replaceChildren(createColumns(view.content, sidebar));
  main.setAttribute("aria-busy", "false");
}

function navigateTo(url) {
  if (new URL(url, location).href !== location.href) history.pushState(null, "", url);
  scrollTo(0, 0);
  renderPage();
}

searchForm.addEventListener("submit", (event) => {
  event.preventDefault();
  const scoring = scoringSelect.selectedIndex > 0 ? scoringSelect.value : null;
  navigateTo(`?${encodeParameters({ q: queryInput.value, where: readState().where, scoring })}`);
});
scoringSelect.addEventListener("change", () => searchForm.requestSubmit());
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  main.focus({ preventScroll: true }); // the link is about to be removed
  navigateTo(link.href);
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  queryInput.focus();
  queryInput.select();
});
addEventListener("popstate", renderPage);
renderPage();
