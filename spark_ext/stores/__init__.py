"""The remote stores, one module each. Other code reaches them through `spark_ext.files`."""

from ndspark.spark_ext.stores.azure import Azure
from ndspark.spark_ext.stores.base import Store
from ndspark.spark_ext.stores.gcs import Gcs
from ndspark.spark_ext.stores.hdfs import Hdfs
from ndspark.spark_ext.stores.s3 import S3

STORES: tuple[Store, ...] = (S3(), Gcs(), Azure(), Hdfs())
BY_SCHEME = {scheme: store for store in STORES for scheme in store.schemes}
