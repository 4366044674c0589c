self-hosted-runner:
  labels: [amd, nvidia, hopper]
