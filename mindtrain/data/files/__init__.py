"""Reading records from JSON, CSV, Excel and Parquet files, as people's tools really save them."""
