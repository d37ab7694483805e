"""The remote stores, one module each. Other code reaches them through `spark_ext.files`."""

from ndspark.spark_ext.stores.azure import AzureStore
from ndspark.spark_ext.stores.base import Store
from ndspark.spark_ext.stores.gcs import GcsStore
from ndspark.spark_ext.stores.hdfs import HdfsStore
from ndspark.spark_ext.stores.s3 import S3Store

STORES: tuple[Store, ...] = (S3Store(), GcsStore(), AzureStore(), HdfsStore())
BY_SCHEME = {scheme: store for store in STORES for scheme in store.schemes}
