// The labelled and proposed boxes, and what the decisions have made of them.
// A decision gives a box in its label file's coordinates, and the view shows it in the pixels of the upright image.
const FIELDS = { class: "label", grade: "grade", box: "box", missing: "added", surplus: "deleted" };

function mapped(matrix, [left, top, right, bottom]) {
  const [first, second] = [{ x: left, y: top }, { x: right, y: bottom }].map((corner) => matrix.transformPoint(corner));
  return [Math.min(first.x, second.x), Math.min(first.y, second.y), Math.max(first.x, second.x), Math.max(first.y, second.y)];
}
const toStored = (frame, box) => mapped(new DOMMatrix(frame.matrix), box).map((edge) => Number(edge.toFixed(6)));
const toPixels = (frame, box) => mapped(new DOMMatrix(frame.matrix).inverse(), box);

// An item is a box of a frame. Its address is what a decision names it by.
function labelled(frame, row) {
  const [place, label, box, grade, id, flags] = frame.boxes[row];
  const twin = flags.includes("twin") ? { twin: true } : {};
  return { frame, id, flags, address: { ...frame.address, place, label, box, grade, ...twin }, before: { label, box, grade } };
}

function proposed(frame, box, label, track) {
  const meets = (other) => other[0] < box[2] && box[0] < other[2] && other[1] < box[3] && box[1] < other[3];
  const beside = frame.boxes.map((one) => one[2]).filter(meets);
  return { frame, flags: [], address: { ...frame.address, added: box, track, beside }, before: { label, box } };
}

function itemOf(card) {
  const frame = data.frames[card.frame];
  return (card.item ??= card.row === undefined ? proposed(frame, card.new.box, card.new.label, card.track) : labelled(frame, card.row));
}

const nameOf = (item) => keyOf(item.address, "");
const decisionOn = (item, field) => decisions.get(keyOf(item.address, field));
const cards = Object.entries(data.queues).flatMap(([kind, queue]) => queue.map((card) => Object.assign(card, { kind })));
const cardsOn = (item) => cards.filter((card) => data.frames[card.frame] === item.frame && nameOf(itemOf(card)) === nameOf(item));

function itemsIn(frame) {
  const isHere = (one) => one.added && one.file === frame.address.file && one.key === frame.address.key;
  const drawn = [...decisions.values()].filter(isHere).map((one) => proposed(frame, one.added, one.new.label, one.track));
  const proposals = data.queues.missing.filter((card) => data.frames[card.frame] === frame).map(itemOf);
  const items = [...frame.boxes.map((_, row) => labelled(frame, row)), ...drawn, ...proposals];
  return [...new Map(items.map((item) => [nameOf(item), item])).values()];
}

// The label, grade and box that an item has now, and whether it is deleted, which a proposal is until it is accepted.
function stateOf(item) {
  if (item.address.added) {
    const decision = decisionOn(item, "added");
    return { ...item.before, ...decision?.new, deleted: !decision?.accepted };
  }
  const accepted = Object.values(FIELDS).map((field) => decisionOn(item, field)).filter((one) => one?.accepted);
  return Object.assign({ ...item.before, deleted: false }, ...accepted.map((one) => one.new));
}

function verdictOn(card) {
  const item = itemOf(card);
  const decision = decisionOn(item, FIELDS[card.kind]);
  if (card.kind !== "surplus" && decisionOn(item, "deleted")?.accepted) return "deleted";
  if (!decision) return "";
  if (!decision.accepted) return "rejected";
  return Object.keys(decision.new).every((name) => same(decision.new[name], card.new[name])) ? "accepted" : "edited";
}

// Returns the key and the decision that give an item's field that value. Its old value rejects a suggestion.
function edited(item, field, value) {
  if (item.address.added) {
    const { deleted, ...now } = { ...stateOf(item), deleted: false, [field]: value };
    return [keyOf(item.address, "added"), { ...item.address, new: now, accepted: !deleted }];
  }
  const key = keyOf(item.address, field);
  if (!same(value ?? item.before[field], item.before[field] ?? false)) return [key, { ...item.address, new: { [field]: value }, accepted: true }];
  const card = cardsOn(item).find((one) => FIELDS[one.kind] === field);
  return [key, card ? { ...item.address, new: card.new, accepted: false } : null];
}
