"""A generated shop database, and questions about it in three tiers."""

import itertools
import random
import sqlite3
import string
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

SCHEMA = """
CREATE TABLE categories (id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, category_id INTEGER REFERENCES categories, price REAL,
  stock INTEGER);
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, city TEXT, age INTEGER);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers, year INTEGER, status TEXT,
  total REAL);
CREATE TABLE order_items (order_id INTEGER REFERENCES orders, product_id INTEGER REFERENCES products, quantity INTEGER);
CREATE TABLE reviews (id INTEGER PRIMARY KEY, product_id INTEGER REFERENCES products,
  customer_id INTEGER REFERENCES customers, rating INTEGER);
"""
GOODS = {
    "Kitchen": "Kettle Pan Knife Toaster Mug Blender",
    "Garden": "Hose Rake Shovel Bench Planter Mower",
    "Office": "Desk Chair Lamp Stapler Printer Notebook",
    "Sports": "Ball Racket Helmet Bicycle Tent Skates",
    "Music": "Guitar Piano Drum Flute Violin Speaker",
    "Clothing": "Jacket Scarf Boots Hat Gloves Shirt",
    "Toys": "Puzzle Kite Doll Robot Marbles Train",
    "Tools": "Hammer Drill Saw Wrench Ladder Pliers",
}
CITIES = "Paris Berlin Madrid Rome Lisbon Vienna Oslo Dublin Prague Warsaw Athens London Tokyo Cairo Lima".split()
SLOTS: dict[str, Sequence[object]] = {
    "product": " ".join(GOODS.values()).split(),
    "category": list(GOODS),
    "customer": [f"user{number}" for number in range(10, 70)],
    "city": CITIES,
    "year": range(2019, 2025),
    "status": ["pending", "shipped", "delivered", "returned"],
    "price": range(20, 180, 5),
    "stock": range(10, 90, 2),
    "age": range(22, 66),
    "id": range(1, 49),
    "count": range(2, 16),
}
_ORDERS = "orders JOIN customers ON customers.id = customer_id"
_PRODUCTS = "products JOIN categories ON categories.id = category_id"
TEMPLATES = {
    "filter": {
        "Which products cost more than {price}?": "SELECT name FROM products WHERE price > {price}",
        "Name the products that are cheaper than {price}.": "SELECT name FROM products WHERE price < {price}",
        "How many products have a stock below {stock}?": "SELECT COUNT(*) FROM products WHERE stock < {stock}",
        "What is the price of the {product}?": "SELECT price FROM products WHERE name = '{product}'",
        "Name the {count} most expensive products.": "SELECT name FROM products ORDER BY price DESC LIMIT {count}",
        "Name the customers who live in {city}.": "SELECT name FROM customers WHERE city = '{city}'",
        "How many customers are older than {age}?": "SELECT COUNT(*) FROM customers WHERE age > {age}",
        "In which city does {customer} live?": "SELECT city FROM customers WHERE name = '{customer}'",
        "List the ids of the {status} orders of {year}.": (
            "SELECT id FROM orders WHERE status = '{status}' AND year = {year}"
        ),
    },
    "join": {
        "How many orders has {customer} placed?": f"SELECT COUNT(*) FROM {_ORDERS} WHERE name = '{{customer}}'",
        "How much did customers from {city} spend in {year}?": (
            f"SELECT SUM(total) FROM {_ORDERS} WHERE city = '{{city}}' AND year = {{year}}"
        ),
        "For each city, count the {status} orders of {year}.": (
            f"SELECT city, COUNT(*) FROM {_ORDERS} WHERE status = '{{status}}' AND year = {{year}} GROUP BY city"
        ),
        "What is the average rating of the {product}?": (
            "SELECT AVG(rating) FROM reviews JOIN products ON products.id = product_id WHERE name = '{product}'"
        ),
        "How many units of the {product} were ordered?": (
            "SELECT SUM(quantity) FROM order_items JOIN products ON products.id = product_id WHERE name = '{product}'"
        ),
        "What is the highest price in the category {category}?": (
            f"SELECT MAX(price) FROM {_PRODUCTS} WHERE categories.name = '{{category}}'"
        ),
        "For each category name, count the products that cost more than {price}.": (
            f"SELECT categories.name, COUNT(*) FROM {_PRODUCTS} WHERE price > {{price}} GROUP BY categories.name"
        ),
    },
    "window": {
        "Give the name and the rank by age, oldest first, of the customers in {city}.": (
            "SELECT name, RANK() OVER (ORDER BY age DESC) FROM customers WHERE city = '{city}'"
        ),
        "Give the name and the rank by price, cheapest first, of the products with a stock above {stock}.": (
            "SELECT name, RANK() OVER (ORDER BY price) FROM products WHERE stock > {stock}"
        ),
        "For customer id {id}, give each order's id and the running sum of the totals.": (
            "SELECT id, SUM(total) OVER (ORDER BY id) FROM orders WHERE customer_id = {id}"
        ),
        "For product id {id}, give each review's id and the rating of the review before it.": (
            "SELECT id, LAG(rating) OVER (ORDER BY id) FROM reviews WHERE product_id = {id}"
        ),
    },
}
QUESTIONS_PER_TEMPLATE = 40


def write_shop(file: Path) -> None:
    """Write the shop, the same every time. Prices are distinct, so no ranking by price has ties."""
    rng = random.Random(0)
    goods = [(name, category) for category, names in enumerate(GOODS.values(), 1) for name in names.split()]
    prices = [cents / 100 for cents in rng.sample(range(500, 20_000), len(goods))]
    products = [
        (index + 1, name, category, prices[index], rng.randrange(100)) for index, (name, category) in enumerate(goods)
    ]
    customers = [
        (index + 1, name, CITIES[index % len(CITIES)], rng.randint(18, 70))
        for index, name in enumerate(SLOTS["customer"])
    ]
    product_ids = range(1, len(products) + 1)
    customer_ids = range(1, len(customers) + 1)
    orders = []
    items = []
    for order in range(1, 901):
        bought = rng.sample(product_ids, rng.randint(1, 3))
        basket = {product: rng.randint(1, 4) for product in bought}
        total = round(sum(prices[product - 1] * quantity for product, quantity in basket.items()), 2)
        orders.append((order, rng.choice(customer_ids), rng.choice(SLOTS["year"]), rng.choice(SLOTS["status"]), total))
        items += [(order, product, quantity) for product, quantity in basket.items()]
    reviews = [
        (review, rng.choice(product_ids), rng.choice(customer_ids), rng.randint(1, 5)) for review in range(1, 601)
    ]
    content: dict[str, Sequence[tuple[object, ...]]] = {
        "categories": list(enumerate(GOODS, 1)),
        "products": products,
        "customers": customers,
        "orders": orders,
        "order_items": items,
        "reviews": reviews,
    }
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.executescript(SCHEMA)
        for table, rows in content.items():
            placeholders = ", ".join("?" * len(rows[0]))
            connection.executemany(f"INSERT INTO {table} VALUES ({placeholders})", rows)


def questions() -> Iterator[dict[str, str]]:
    """Yield rows of question, sql and task_name. No two have the same question or the same query."""
    rng = random.Random(0)
    for tier, templates in TEMPLATES.items():
        for question, sql in templates.items():
            names = [name for _, name, _, _ in string.Formatter().parse(question) if name]
            fillings = list(itertools.product(*(SLOTS[name] for name in names)))
            for filling in rng.sample(fillings, min(len(fillings), QUESTIONS_PER_TEMPLATE)):
                values = dict(zip(names, filling, strict=True))
                yield {"question": question.format(**values), "sql": sql.format(**values), "task_name": tier}
