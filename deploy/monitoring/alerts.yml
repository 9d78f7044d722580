groups:
  - name: aenv
    rules:
      - alert: AenvNodeDown
        expr: up{job="aenv"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the API key."

      - alert: AenvSandboxesLost
        expr: sum by (instance) (increase(aenv_sandboxes_ended_total{reason=~"crashed|node_lost"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Sandboxes on {{ $labels.instance }} ended by a fault of the host. Its log says why."

      - alert: AenvRequestsFail
        expr: |
          sum by (instance) (rate(aenv_request_seconds_count{status=~"500|503"}[5m]))
            / sum by (instance) (rate(aenv_request_seconds_count{route!="GET /health"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.instance }} fail. Run `aenv doctor` there."

      - alert: AenvCommitsBehind
        expr: aenv_commits_behind > 32
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The store does not keep up with {{ $labels.instance }}, whose death would lose those snapshots."

      - alert: AenvShortOfMemory
        expr: aenv_memory_bytes{kind="available"} < ignoring (kind) 1.25 * aenv_memory_bytes{kind="reserve"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is about to refuse new sandboxes for want of memory."

      - alert: AenvGuestsHeld
        expr: rate(aenv_memory_holds_total[2m]) > 0 or aenv_held_guests > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Guests on {{ $labels.instance }} stand still for want of memory. Lower max_sandboxes."

      - alert: AenvShortOfDisk
        expr: aenv_disk_state{state="low"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses new sandboxes for want of disk space or inodes. Its log says which."

      - alert: AenvDiskFails
        expr: aenv_disk_state{state="failing"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} takes no writes, so it keeps its guests' in memory."

      - alert: AenvGuestsStalled
        expr: aenv_stalled_disks > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Guests on {{ $labels.instance }} stand still until its disk has room."
