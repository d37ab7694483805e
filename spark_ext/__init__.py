"""Arrays, images and boxes as Spark columns, and tables that hold them."""
