// Names and labels come from users' files, so they are only inserted as text nodes.

const $ = (id) => document.getElementById(id);
const viewer = $("viewer");
const filters = $("filters").elements;

let query = null; // {id} or {polygon}; {} requests the outliers
let source = null; // the name of the displayed source
let stroke = null; // the points of the sketch in progress

function createElement(tag, attributes = {}, ...children) {
  const node = ["image", "polygon", "title"].includes(tag)
    ? document.createElementNS(viewer.namespaceURI, tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function setStatus(text, isError = false) {
  $("status").textContent = text;
  $("status").classList.toggle("error", isError);
}

const buildUrl = (path, values) => `api/${path}?${new URLSearchParams(values)}`;
const getFileName = (name) => (name ?? "").split(/[\\/]/).pop();
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// A new request on a channel aborts the previous one, so a slow response never replaces a later one.
const abortControllers = {};
async function fetchJson(channel, requestUrl, options = {}) {
  abortControllers[channel]?.abort();
  abortControllers[channel] = new AbortController();
  const response = await fetch(requestUrl, { ...options, signal: abortControllers[channel].signal });
  const body = await response.json();
  if (response.ok) return body;
  throw new Error(body.detail.map?.((error) => `${error.loc.at(-1)}: ${error.msg}`) ?? body.detail);
}

addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  if (event.reason.name !== "AbortError") setStatus(event.reason.message, true);
});

function createCard(imageUrl, lines, onclick) {
  const node = createElement("button", { class: "card", title: lines.join("\n") });
  if (imageUrl) node.append(createElement("img", { src: imageUrl, alt: "", loading: "lazy" }));
  node.append(...lines.map((line, row) => createElement(row ? "small" : "span", {}, line)));
  node.onclick = onclick;
  return node;
}

async function listSources(start = 0) {
  const page = await fetchJson("list", buildUrl("sources", { containing: $("find").value, start }));
  if (!start) $("sources").replaceChildren();
  for (const { name, has_image } of page.sources) {
    const imageUrl = has_image && buildUrl("thumbnail", { name });
    const node = createCard(imageUrl, [getFileName(name)], () => openSource(name));
    node.title = name;
    $("sources").append(node);
  }
  $("more").hidden = !page.more;
  return page.sources;
}

function resetViewer(name, title, hint, viewBox) {
  source = name;
  viewer.replaceChildren();
  viewer.classList.remove("sketching");
  viewer.setAttribute("viewBox", viewBox.join(" "));
  $("title").textContent = title;
  $("hint").textContent = hint;
  for (const node of $("sources").children) node.classList.toggle("current", node.title === name);
}

function computeBounds(points) {
  const [low, high] = [Math.min, Math.max].map((reducer) =>
    [0, 1].map((axis) => points.reduce((bound, point) => reducer(bound, point[axis]), points[0]?.[axis] ?? 0)),
  );
  return [...low, high[0] - low[0], high[1] - low[1]];
}

function showImage({ image, shapes, more }, name, title, highlightedId) {
  const box = image ? [0, 0, image.width, image.height] : computeBounds(shapes.flatMap((shape) => shape.polygon));
  const hint = `${more ? "The first " : ""}${formatCount(shapes.length, "object")}. Scroll to zoom.`;
  resetViewer(name, title, hint, box);
  if (image) {
    const { url: href, width, height } = image;
    viewer.append(createElement("image", { href, width, height, preserveAspectRatio: "none" }));
  }
  // Small objects are drawn last, so that one inside another can be clicked.
  const getBoxArea = (shape) => computeBounds(shape.polygon).slice(2).reduce((a, b) => a * b);
  const byArea = shapes.map((shape) => [getBoxArea(shape), shape]).sort((a, b) => b[0] - a[0]);
  for (const [, shape] of byArea) {
    const tooltip = [shape.id && `#${shape.id}`, shape.label, shape.score?.toFixed(2)];
    const attributes = { points: shape.polygon.join(" "), tabindex: 0, "data-id": shape.id ?? "" };
    const node = createElement("polygon", attributes, createElement("title", {}, tooltip.filter(Boolean).join(" ")));
    if (shape.id) node.classList.toggle("query", shape.id === query?.id);
    if (shape.id) node.classList.toggle("shown", shape.id === highlightedId);
    node.onclick = () => {
      viewer.querySelector(".query")?.classList.remove("query");
      node.classList.add("query");
      search(shape.id ? { id: shape.id } : { polygon: shape.polygon });
    };
    node.onkeydown = (event) => event.key === "Enter" && node.onclick();
    viewer.append(node);
  }
}

async function openSource(name, highlightedId) {
  showImage(await fetchJson("viewer", buildUrl("source", { name })), name, name, highlightedId);
  if (filters.current_source.checked) await search();
}

async function openPhoto(file) {
  if (!file) return;
  setStatus("Finding the objects…");
  const response = await fetchJson("viewer", "api/photo", { method: "POST", body: file });
  showImage(response, null, file.name);
  setStatus(response.shapes.length ? "Click an object." : "The model found nothing in this photo.");
}

async function search(newQuery = query) {
  query = newQuery;
  if (!query) return;
  const request = {
    ...query,
    rerank: filters.rerank.checked,
    source: filters.current_source.checked ? source : null,
    fields: filters.fields.value.split(",").filter((field) => field.trim()),
  };
  const names = "k label min_score min_area max_area unit pixel_size on_border".split(" ");
  for (const name of names) {
    if (filters[name].value) request[name] = filters[name].value;
  }
  setStatus("Searching…");
  $("matches").replaceChildren();
  const matches = await fetchJson("search", "api/search", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(request),
  });
  for (const match of matches) {
    const lines = [`${match.distance.toFixed(3)} ${match.label ?? ""}`];
    lines.push(`#${match.id} ${getFileName(match.source)}`);
    if ("angle" in match) {
      const mirroring = match.mirrored ? " mirrored" : "";
      const ratio = match.size_ratio === null ? "" : ` ×${match.size_ratio.toFixed(1)}`;
      lines.push(`${Math.round(match.angle)}°${ratio}${mirroring}`);
    }
    const withoutImage = { shapes: [match] };
    const openMatch = () =>
      match.source === null ? showImage(withoutImage, null, "") : openSource(match.source, match.id);
    $("matches").append(createCard(buildUrl("crop", { id: match.id }), lines, openMatch));
  }
  const description = query.id ? `nearest to #${query.id}` : query.polygon ? "nearest" : "farthest from the others";
  setStatus(matches.length ? `The ${formatCount(matches.length, "shape")} ${description}.` : "No shape passes the filters.");
}

function getEventPoint(event) {
  const screen = new DOMPoint(event.clientX, event.clientY);
  const { x, y } = screen.matrixTransform(viewer.getScreenCTM().inverse());
  return [x, y];
}

function startSketching() {
  abortControllers.viewer?.abort();
  resetViewer(null, "Sketch", "Draw one outline. It closes when you release the button.", [0, 0, 500, 500]);
  viewer.classList.add("sketching");
}

viewer.onpointerdown = (event) => {
  if (!viewer.classList.contains("sketching")) return;
  stroke = [getEventPoint(event)];
  viewer.replaceChildren(createElement("polygon", { class: "query" }));
  viewer.setPointerCapture(event.pointerId);
};
viewer.onpointermove = (event) => {
  if (!stroke) return;
  stroke.push(getEventPoint(event));
  viewer.firstChild.setAttribute("points", stroke.join(" "));
};
viewer.onpointerup = viewer.onpointercancel = () => {
  if (stroke?.length > 2) search({ polygon: stroke });
  stroke = null;
};
viewer.onwheel = (event) => {
  event.preventDefault();
  const [x, y] = getEventPoint(event);
  const zoom = event.deltaY > 0 ? 1.2 : 1 / 1.2;
  const box = viewer.viewBox.baseVal;
  const corner = [x + (box.x - x) * zoom, y + (box.y - y) * zoom];
  viewer.setAttribute("viewBox", [...corner, box.width * zoom, box.height * zoom].join(" "));
};

$("sketch").onclick = startSketching;
$("outliers").onclick = () => search({});
$("filters").oninput = () => search();
$("find").oninput = () => listSources();
$("more").onclick = () => listSources($("sources").children.length);
$("open-photo").onclick = () => $("photo").click();
$("photo").onchange = () => openPhoto($("photo").files[0]).finally(() => ($("photo").value = ""));
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  openPhoto(event.dataTransfer.files[0]);
};

async function initializePage() {
  const [info, sources] = await Promise.all([fetchJson("info", "api/info"), listSources()]);
  const counts = `${formatCount(info.shapes, "shape")} from ${formatCount(info.sources, "source")}`;
  $("summary").textContent = `${getFileName(info.path)}: ${counts}, ${info.descriptor} descriptor`;
  $("open-photo").hidden = !info.model;
  filters.label.append(...Object.keys(info.labels).map((value) => createElement("option", { value }, value)));
  if (sources.length) await openSource(sources[0].name);
  else startSketching();
}

initializePage();
