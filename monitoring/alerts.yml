# Alert rules for the metrics of `gpu web`. They expect the scrape job to be called gpuvalet.
groups:
  - name: gpuvalet
    rules:
      - alert: GpuvaletUnreachable
        expr: up{job="gpuvalet"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "gpu web on {{ $labels.instance }} does not answer, so no other alert can fire."

      - alert: GpuDriverDown
        expr: gpuvalet_driver_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The NVIDIA driver on {{ $labels.instance }} is missing or hangs. Run `gpu doctor`."

      - alert: GpuUnreadable
        expr: gpuvalet_gpu_readable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} cannot be read. Run `gpu doctor`."

      - alert: GpuHot
        expr: gpuvalet_gpu_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is at {{ $value }} °C."

      # A personal daemon leaves when it has nothing to do, so that alone is no fault. A shared daemon that is down
      # leaves the queue unknown, unless root runs `gpu web`.
      - alert: GpuvaletDaemonDown
        expr: >-
          gpuvalet_daemon_up == 0
          unless (gpuvalet_queue_jobs_waiting + gpuvalet_queue_jobs_running == 0
                  unless ignoring (service, state) gpuvalet_service_state)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} is down, and is needed. Run `gpu daemon status`."

      - alert: GpuServiceFailed
        expr: gpuvalet_service_state{state="failed"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Service {{ $labels.service }} on {{ $labels.instance }} did not come back. Run `gpu service list`."

      - alert: GpuQueuePaused
        expr: gpuvalet_queue_paused == 1 and gpuvalet_queue_jobs_waiting > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Jobs wait on {{ $labels.instance }}, and its queue is paused. Run `gpu resume`."

      - alert: GpuJobWaitsLong
        expr: gpuvalet_queue_oldest_wait_seconds > 24 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job on {{ $labels.instance }} has waited for over a day. `gpu jobs` says why."

      - alert: GpuMemoryIdleWhileJobsWait
        expr: gpuvalet_user_idle_memory_bytes > 2^30 and ignoring (user) gpuvalet_queue_jobs_waiting > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.user }} holds {{ $value | humanize1024 }}B idle on {{ $labels.instance }} while jobs wait."
