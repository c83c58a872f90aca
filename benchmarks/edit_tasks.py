"""Source files, each with a small edit to ask a model for."""

_ORDERS = '''"""Prices of orders."""

from dataclasses import dataclass, field


@dataclass
class Line:
    product_id: str
    quantity: int


@dataclass
class Order:
    lines: list[Line] = field(default_factory=list)
    discount: float = 0.0
    shipping_fee: float = 4.5
    free_shipping_from: float = 50.0


def subtotal(order, catalogue):
    """Add up the lines of an order."""
    total = 0.0
    for line in order.lines:
        product = catalogue.find(line.product_id)
        if product is None:
            raise KeyError(f"unknown product {line.product_id}")
        total += product.price * line.quantity
    return total


def price_of_order(order, catalogue, tax_rate):
    """The subtotal with the discount, shipping and tax."""
    total = subtotal(order, catalogue) * (1 - order.discount)
    if total < order.free_shipping_from:
        total += order.shipping_fee
    return round(total * (1 + tax_rate), 2)
'''
_CACHE = """export class Cache {
  constructor(capacity, lifetime) {
    this.capacity = capacity;
    this.lifetime = lifetime;
    this.entries = new Map();
  }

  get(key) {
    const entry = this.entries.get(key);
    if (entry === undefined || entry.expiry < Date.now()) {
      this.entries.delete(key);
      return null;
    }
    // A Map keeps the order of insertion, so this marks the entry as the newest.
    this.entries.delete(key);
    this.entries.set(key, entry);
    return entry.value;
  }

  put(key, value) {
    this.entries.set(key, { value, expiry: Date.now() + this.lifetime });
    while (this.entries.size > this.capacity) {
      const [oldest] = this.entries.keys();
      this.entries.delete(oldest);
    }
  }
}
"""


def _ask(language: str, source: str, edit: str) -> str:
    return f"```{language}\n{source}```\n\n{edit} Reply with the whole file, and nothing else."


EDITS = {
    "rename a function": _ask("python", _ORDERS, "Rename the function subtotal to sum_of_lines."),
    "add a method": _ask("javascript", _CACHE, "Add a method clear() that removes every entry."),
}
