groups:
  - name: soci-proxy
    rules:
      - alert: SociProxyDown
        expr: absent(soci_proxy_cache_limit_bytes)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No replica of soci-proxy is being scraped. Agents turn to the registries, and the stock snapshotter fails its reads after five minutes.
      - alert: SociProxyFailingReads
        expr: |
          sum(rate(soci_proxy_first_byte_seconds_count{kind="blobs", status=~"5.."}[5m]))
            / sum(rate(soci_proxy_first_byte_seconds_count{kind="blobs"}[5m])) > 0.05
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of blob requests fail. The status page shows which upstream or tier is at fault.
      - alert: SociProxyCutAnswers
        expr: sum(increase(soci_proxy_cut_answers_total[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: A response was cut short. If the stock snapshotter was reading it, a container got an I/O error.
      - alert: SociProxyUpstreamFailing
        expr: |
          sum by (upstream) (rate(soci_proxy_upstream_requests_total{outcome=~"error|throttled"}[5m]))
            / sum by (upstream) (rate(soci_proxy_upstream_requests_total[5m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} is failing or throttling. What is cached is still served."
      - alert: SociProxyRateLimitLow
        expr: min by (upstream) (soci_proxy_upstream_rate_limit_remaining) < 10
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} allows fewer than ten more pulls. Give the proxy credentials for it."
      - alert: SociProxyBucketFailing
        expr: |
          sum(rate(soci_proxy_bucket_requests_total{outcome="error"}[5m]))
            / sum(rate(soci_proxy_bucket_requests_total[5m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The bucket is failing, so no new index is announced.
      - alert: SociProxyBuildsFailing
        expr: sum(increase(soci_proxy_build_duration_seconds_count{outcome="failed"}[30m])) > 2
        labels: { severity: warning }
        annotations:
          summary: Index builds are failing, so nodes pull those images in full.
      - alert: SociProxyNodesWaiting
        expr: sum(soci_proxy_waiting_nodes) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Nodes have waited for indexes for ten minutes. Warm images on push, or add cores.
      - alert: SociProxyCacheTooSmall
        expr: |
          increase(soci_proxy_cache_evicted_bytes_total{tier="disk"}[1h])
            > soci_proxy_cache_limit_bytes{tier="disk"}
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has replaced its whole disk cache within an hour."
      - alert: SociProxyLazyStartsSlow
        expr: |
          histogram_quantile(0.5, sum by (le) (increase(soci_proxy_start_duration_seconds_bucket{mode="lazy"}[1h]))) > 120
            and on() sum(increase(soci_proxy_start_duration_seconds_count{mode="lazy"}[1h])) >= 5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Half of the last hour's lazy starts took over two minutes. An image's status page shows where the time went.
      - alert: SociProxyLazyStartsStopped
        expr: max(soci_proxy_switch{switch="lazy_stopped"}) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Lazy starts have been stopped for an hour. The command soci-proxy resume-lazy resumes them.
      - alert: SociProxyNodeUnhealthy
        expr: soci_proxy_agent_healthy == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot start images lazily. Its annotation soci-proxy/health says why."
      - alert: SociProxyContainersCutOff
        expr: soci_proxy_agent_finding{code="cut-off-containers"} == 1
        labels: { severity: critical }
        annotations:
          summary: "Containers on {{ $labels.instance }} lost their lazy layers while the agent was stopped. Delete those pods."
      - alert: SociProxyWrongBytes
        expr: soci_proxy_agent_finding{code="wrong-bytes"} == 1
        labels: { severity: critical }
        annotations:
          summary: "Containers on {{ $labels.instance }} may have read wrong files. Its annotation soci-proxy/health names the image."
      - alert: SociProxyReadsStalled
        expr: soci_proxy_agent_stalled_reads > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Containers on {{ $labels.instance }} wait for bytes that neither the proxy nor the registry delivers."
      - alert: SociProxyAgentDown
        expr: up{job="soci-proxy-agent"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer. Without it, the node starts no container."
