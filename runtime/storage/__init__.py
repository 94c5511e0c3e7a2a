"""What runs store: formats, their migrations, and keeping secrets out of them."""
