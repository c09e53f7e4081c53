// Draws a frame with its boxes, and zooms.
const svg = byId("view");
let viewport = [0, 0, 1, 1];

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

const extentOf = ([left, top, right, bottom]) => ({ x: left, y: top, width: right - left, height: bottom - top });
const shape = (tag, attributes) => byId("shapes").appendChild(setAttributes(document.createElementNS(svg.namespaceURI, tag), attributes));
const pointOf = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
const screenPixel = () => 1 / svg.getScreenCTM().a;

function showPicture(id, picture) {
  byId(id).style.display = picture ? "" : "none";
  if (picture) setAttributes(byId(id), { href: picture.url ?? byId(`picture${picture.number}`).textContent, ...extentOf(picture.window) });
}

// The page holds small pictures. The image itself is sharper, and is shown if it is still where it was.
function showPictures(card) {
  const frame = data.frames[card.frame];
  for (const [id, picture] of Object.entries({ overview: frame.overview, detail: card.detail, tint: card.tint, original: null })) showPicture(id, picture);
  const image = (showPictures.awaited = new Image());
  image.onload = () => {
    const fits = same([0, 0, image.naturalWidth, image.naturalHeight], frame.overview.window);
    if (fits && image === showPictures.awaited) showPicture("original", { url: image.src, window: frame.overview.window });
  };
  if (frame.original) image.src = frame.original;
}

function look(window) {
  viewport = window;
  svg.setAttribute("viewBox", Object.values(extentOf(window)).join(" "));
}

function lookAt([left, top, right, bottom]) {
  const [across, down] = [right - left, bottom - top].map((side) => Math.max(side * data.margin, (data.smallestView - side) / 2));
  look([left - across, top - down, right + across, bottom + down]);
}

function zoom(factor, { x, y }) {
  const width = (viewport[2] - viewport[0]) / factor;
  if (width > 4 && width < 1e5) look(viewport.map((edge, at) => (at % 2 ? y + (edge - y) / factor : x + (edge - x) / factor)));
}

// `dragged` is the selected box while the pointer holds one of its edges.
function drawBoxes(card, selected, chosenEdge, dragged) {
  const frame = selected.frame;
  const items = itemsIn(frame).map((item) => ({ item, state: stateOf(item), box: toPixels(frame, stateOf(item).box) }));
  const area = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]);
  byId("shapes").replaceChildren();
  // Small boxes are drawn last, so that a click can reach them.
  for (const { item, state, box } of items.sort((first, second) => area(second) - area(first))) {
    const isRefused = item.address.added && state.deleted;
    if (nameOf(item) === nameOf(selected) || (isRefused && decisionOn(item, "added"))) continue;
    const look = item.flags.includes("ignored") ? "ignored" : `neighbour ${isRefused ? "suggested" : state.deleted ? "deleted" : ""}`;
    shape("rect", { ...extentOf(box), class: look }).item = item;
    if (look !== "ignored") shape("text", { x: box[0], y: box[1] - 3 * screenPixel(), "font-size": 12 * screenPixel() }).textContent = state.label.slice(0, 24);
  }
  const state = stateOf(selected);
  const box = dragged ?? toPixels(frame, state.box);
  if (!same(state.box, selected.before.box)) shape("rect", { ...extentOf(toPixels(frame, selected.before.box)), class: "before" });
  for (const own of cardsOn(itemOf(card)).filter((one) => one.kind === "box" && !verdictOn(one))) {
    shape("rect", { ...extentOf(toPixels(frame, own.new.box)), class: "suggested" });
  }
  const isOpen = selected.address.added && !decisionOn(selected, "added");
  shape("rect", { ...extentOf(box), id: "selected", class: isOpen ? "suggested" : state.deleted ? "deleted" : "selected" });
  if (selected.flags.includes("derived")) return;
  for (const edge of [0, 1, 2, 3]) {
    const ends = edge % 2 ? { x1: box[0], x2: box[2], y1: box[edge], y2: box[edge] } : { x1: box[edge], x2: box[edge], y1: box[1], y2: box[3] };
    shape("line", { ...ends, class: `edge ${edge % 2 ? "" : "upright"} ${edge === chosenEdge ? "chosen" : ""}` }).edge = edge;
  }
}
