apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
cgroupDriver: cgroupfs
enforceNodeAllocatable: []
failSwapOn: false
protectKernelDefaults: true
# Without CAP_SYS_RESOURCE it can neither lower its score nor raise its limit.
oomScoreAdj: 0
maxOpenFiles: 4096
# The tests move faster than the defaults, which are a minute and ten seconds.
syncFrequency: 5s
nodeStatusUpdateFrequency: 2s
crashLoopBackOff: { maxContainerRestartPeriod: 5s }
featureGates: { KubeletCrashLoopBackOffMax: true }
