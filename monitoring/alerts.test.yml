# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: only gpuvalet's own targets count
    interval: 1m
    input_series:
      - {series: 'up{instance="a", job="gpuvalet"}', values: 0+0x70}
      - {series: 'up{instance="b", job="gpuvalet"}', values: 1+0x70}
      - {series: 'up{instance="c", job="node"}', values: 0+0x70}
    alert_rule_test:
      - {alertname: GpuvaletUnreachable, eval_time: 0m, exp_alerts: []}
      - alertname: GpuvaletUnreachable
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: "a", job: "gpuvalet", severity: "warning"}
            exp_annotations: {summary: "gpu web on a does not answer, so no other alert can fire."}

  - name: a driver that is down
    interval: 1m
    input_series:
      - {series: 'gpuvalet_driver_up{instance="a"}', values: 0+0x70}
      - {series: 'gpuvalet_driver_up{instance="b"}', values: 1+0x70}
    alert_rule_test:
      - {alertname: GpuDriverDown, eval_time: 0m, exp_alerts: []}
      - alertname: GpuDriverDown
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: "a", severity: "critical"}
            exp_annotations: {summary: "The NVIDIA driver on a is missing or hangs. Run `gpu doctor`."}

  - name: one lost GPU of two
    interval: 1m
    input_series:
      - {series: 'gpuvalet_gpu_readable{instance="a", gpu="0"}', values: 1+0x70}
      - {series: 'gpuvalet_gpu_readable{instance="a", gpu="1"}', values: 0+0x70}
    alert_rule_test:
      - {alertname: GpuUnreadable, eval_time: 0m, exp_alerts: []}
      - alertname: GpuUnreadable
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "1", severity: "critical"}
            exp_annotations: {summary: "GPU 1 on a cannot be read. Run `gpu doctor`."}

  - name: one hot GPU of two
    interval: 1m
    input_series:
      - {series: 'gpuvalet_gpu_temperature_celsius{instance="a", gpu="0"}', values: 85+0x70}
      - {series: 'gpuvalet_gpu_temperature_celsius{instance="a", gpu="1"}', values: 91+0x70}
    alert_rule_test:
      - {alertname: GpuHot, eval_time: 0m, exp_alerts: []}
      - alertname: GpuHot
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: "a", gpu: "1", severity: "warning"}
            exp_annotations: {summary: "GPU 1 on a is at 91 °C."}

  - name: a daemon may be away only when it is known to have nothing to do
    interval: 1m
    input_series:
      - {series: 'gpuvalet_daemon_up{instance="up"}', values: 1+0x70}
      - {series: 'gpuvalet_queue_jobs_waiting{instance="up"}', values: 2+0x70}
      - {series: 'gpuvalet_queue_jobs_running{instance="up"}', values: 0+0x70}
      - {series: 'gpuvalet_daemon_up{instance="unneeded"}', values: 0+0x70}
      - {series: 'gpuvalet_queue_jobs_waiting{instance="unneeded"}', values: 0+0x70}
      - {series: 'gpuvalet_queue_jobs_running{instance="unneeded"}', values: 0+0x70}
      - {series: 'gpuvalet_daemon_up{instance="jobs"}', values: 0+0x70}
      - {series: 'gpuvalet_queue_jobs_waiting{instance="jobs"}', values: 2+0x70}
      - {series: 'gpuvalet_queue_jobs_running{instance="jobs"}', values: 0+0x70}
      - {series: 'gpuvalet_daemon_up{instance="services"}', values: 0+0x70}
      - {series: 'gpuvalet_queue_jobs_waiting{instance="services"}', values: 0+0x70}
      - {series: 'gpuvalet_queue_jobs_running{instance="services"}', values: 0+0x70}
      - {series: 'gpuvalet_service_state{instance="services", service="vllm", state="unknown"}', values: 1+0x70}
      - {series: 'gpuvalet_daemon_up{instance="unknown"}', values: 0+0x70}
    alert_rule_test:
      - {alertname: GpuvaletDaemonDown, eval_time: 0m, exp_alerts: []}
      - alertname: GpuvaletDaemonDown
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: "jobs", severity: "critical"}
            exp_annotations: {summary: "The daemon on jobs is down, and is needed. Run `gpu daemon status`."}
          - exp_labels: {instance: "services", severity: "critical"}
            exp_annotations: {summary: "The daemon on services is down, and is needed. Run `gpu daemon status`."}
          - exp_labels: {instance: "unknown", severity: "critical"}
            exp_annotations: {summary: "The daemon on unknown is down, and is needed. Run `gpu daemon status`."}

  - name: a service that stepped aside has not failed
    interval: 1m
    input_series:
      - {series: 'gpuvalet_service_state{instance="a", service="vllm", state="failed"}', values: 1+0x70}
      - {series: 'gpuvalet_service_state{instance="a", service="comfy", state="failed"}', values: 0+0x70}
      - {series: 'gpuvalet_service_state{instance="a", service="comfy", state="aside"}', values: 1+0x70}
    alert_rule_test:
      - {alertname: GpuServiceFailed, eval_time: 0m, exp_alerts: []}
      - alertname: GpuServiceFailed
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: "a", service: "vllm", state: "failed", severity: "critical"}
            exp_annotations: {summary: "Service vllm on a did not come back. Run `gpu service list`."}

  - name: a pause matters when jobs wait
    interval: 1m
    input_series:
      - {series: 'gpuvalet_queue_paused{instance="a"}', values: 1+0x70}
      - {series: 'gpuvalet_queue_jobs_waiting{instance="a"}', values: 3+0x70}
      - {series: 'gpuvalet_queue_paused{instance="b"}', values: 1+0x70}
      - {series: 'gpuvalet_queue_jobs_waiting{instance="b"}', values: 0+0x70}
    alert_rule_test:
      - {alertname: GpuQueuePaused, eval_time: 0m, exp_alerts: []}
      - alertname: GpuQueuePaused
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: "a", severity: "warning"}
            exp_annotations: {summary: "Jobs wait on a, and its queue is paused. Run `gpu resume`."}

  - name: a wait of over a day
    interval: 1m
    input_series:
      - {series: 'gpuvalet_queue_oldest_wait_seconds{instance="a"}', values: 90000+0x70}
      - {series: 'gpuvalet_queue_oldest_wait_seconds{instance="b"}', values: 3600+0x70}
    alert_rule_test:
      - {alertname: GpuJobWaitsLong, eval_time: 0m, exp_alerts: []}
      - alertname: GpuJobWaitsLong
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: "a", severity: "warning"}
            exp_annotations: {summary: "A job on a has waited for over a day. `gpu jobs` says why."}

  - name: idle memory matters when jobs wait
    interval: 1m
    input_series:
      - {series: 'gpuvalet_user_idle_memory_bytes{instance="a", user="ana"}', values: 8589934592+0x70}
      - {series: 'gpuvalet_user_idle_memory_bytes{instance="a", user="minh"}', values: 314572800+0x70}
      - {series: 'gpuvalet_queue_jobs_waiting{instance="a"}', values: 1+0x70}
      - {series: 'gpuvalet_user_idle_memory_bytes{instance="b", user="ana"}', values: 8589934592+0x70}
      - {series: 'gpuvalet_queue_jobs_waiting{instance="b"}', values: 0+0x70}
    alert_rule_test:
      - {alertname: GpuMemoryIdleWhileJobsWait, eval_time: 0m, exp_alerts: []}
      - alertname: GpuMemoryIdleWhileJobsWait
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: "a", user: "ana", severity: "warning"}
            exp_annotations: {summary: "ana holds 8GiB idle on a while jobs wait."}
