# For `promtool test rules`: store 0 is in every kind of trouble, and store 1 is well.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'swapstore_disk_used_bytes{store="0"}', values: 95x120 }
      - { series: 'swapstore_disk_used_bytes{store="1"}', values: 50x120 }
      - { series: 'swapstore_disk_limit_bytes{store="0"}', values: 100x120 }
      - { series: 'swapstore_disk_limit_bytes{store="1"}', values: 100x120 }
      - { series: 'swapstore_checksum_errors_total{store="0"}', values: 0x110 1x10 }
      - { series: 'swapstore_checksum_errors_total{store="1"}', values: 0x120 }
      - { series: 'swapstore_io_errors_total{store="0"}', values: 0x110 1x10 }
      - { series: 'swapstore_io_errors_total{store="1"}', values: 0x120 }
      - { series: 'swapstore_stall_seconds_total{store="0"}', values: 0+45x120 }
      - { series: 'swapstore_stall_seconds_total{store="1"}', values: 0+45x120 }
      - { series: 'swapstore_clients{store="0"}', values: 0x120 }
      - { series: 'swapstore_clients{store="1"}', values: 4x120 }
      - { series: 'swapstore_written_bytes_total{store="0",drive="a"}', values: 0+6e10x120 }
      - { series: 'swapstore_written_bytes_total{store="1",drive="b"}', values: 0+6e8x120 }
    promql_expr_test:
      - expr: count by (alertname, store, drive) (ALERTS{alertstate="firing"})
        eval_time: 118m
        exp_samples:
          - { labels: '{alertname="SwapstoreDiskNearlyFull",store="0"}', value: 1 }
          - { labels: '{alertname="SwapstoreCorruption",store="0"}', value: 1 }
          - { labels: '{alertname="SwapstoreIoErrors",store="0"}', value: 1 }
          - { labels: '{alertname="SwapstoreStallBound",store="0"}', value: 1 }
          - { labels: '{alertname="SwapstoreDriveWear",drive="a"}', value: 1 }
