groups:
  - name: swapstore
    rules:
      - alert: SwapstoreDiskNearlyFull
        expr: swapstore_disk_used_bytes / swapstore_disk_limit_bytes > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Swap space on {{ $labels.drive }} is {{ $value | humanizePercentage }} full.
          description: Free some space or add a drive. A step that finds no room fails.

      - alert: SwapstoreCorruption
        expr: swapstore_checksum_errors_total > 0
        labels: { severity: critical }
        annotations:
          summary: A drive on {{ $labels.instance }} returned other bytes than were written.
          description: Check the drive, and resume from a checkpoint.

      - alert: SwapstoreIoErrors
        expr: increase(swapstore_io_errors_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: Reads or writes are failing on {{ $labels.instance }}.
          description: The job's log names the drive and the cause.

      # The service adds up the waits of all its clients.
      - alert: SwapstoreStallBound
        expr: rate(swapstore_stall_seconds_total[10m]) / clamp_min(swapstore_clients, 1) > 0.5
        for: 30m
        labels: { severity: info }
        annotations:
          summary: Training waits for swapping {{ $value | humanizePercentage }} of the time.
          description: More tokens a step, a larger host_memory or another drive would help.

      # In terabytes a day. At 20, a drive rated for 1,200 TB lasts two months: set your own.
      - alert: SwapstoreDriveWear
        expr: sum by (instance, drive) (rate(swapstore_written_bytes_total[1h])) * 86400 / 1e12 > 20
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.drive }} is taking {{ $value | printf "%.0f" }} TB of writes a day.'
          description: Compare that with its rated endurance. A larger host_memory writes less.
