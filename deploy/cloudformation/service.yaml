AWSTemplateFormatVersion: "2010-09-09"
Description: soci-proxy for a region - replicas on Fargate behind a PrivateLink endpoint service, warmed on ECR pushes

Parameters:
  Image:
    Type: String
    Description: The image built from the Dockerfile, in this account's ECR
    AllowedPattern: '[0-9]{12}\.dkr\.ecr\.[a-z0-9.-]+/[a-z0-9._/-]+:[A-Za-z0-9._-]+'
  Vpc:
    Type: AWS::EC2::VPC::Id
  VpcCidr:
    Type: String
    Description: The address range that holds the subnets.
    AllowedPattern: '[0-9.]+/[0-9]+'
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: Private subnets, one in each zone that has nodes, with a route to ECR, S3, SQS, Secrets Manager and CloudWatch Logs
  RouteTables:
    Type: CommaDelimitedList
    Description: >-
      The route tables of those subnets, to which the stack adds an S3 gateway endpoint. Leave it empty only if they have
      one already, or every byte from ECR and the bucket is charged as NAT traffic.
    Default: ""
  Access:
    Type: String
    Description: open lets whoever has an endpoint pull with the proxy's role; passthrough checks each node's own credentials
    AllowedValues: [open, passthrough]
  Certificate:
    Type: String
    Description: The ARN of an ACM certificate for the name that nodes use. Without one, traffic is plain HTTP on port 80.
    Default: ""
  Name:
    Type: String
    Description: The DNS name in that certificate. The stack points it at the load balancer, for nodes in this VPC.
    Default: ""
  AdminCertificate:
    Type: String
    Description: >-
      The ARN of an ACM certificate for AdminName. With it, a second load balancer serves the status page and the admin
      API over TLS, to VpcCidr.
    Default: ""
  AdminName:
    Type: String
    Description: The DNS name in AdminCertificate, which must differ from Name
    Default: ""
  MetricsCidr:
    Type: String
    Description: The address range that may reach each replica's port 5001 to scrape /metrics. That port has no TLS.
    Default: ""
    AllowedPattern: '([0-9.]+/[0-9]+)?'
  Repositories:
    Type: String
    Description: The ECR repositories that the proxy may read, as an IAM pattern
    Default: "*"
  WarmOnPush:
    Type: String
    Description: Pushes to repositories that match this pattern are warmed
    Default: "*"
  OtherUpstreams:
    Type: String
    Description: Registries besides this account's ECR, separated by commas, such as docker.io,nvcr.io
    Default: ""
  Consumers:
    Type: CommaDelimitedList
    Description: The ARNs of principals that may make endpoints, such as arn:aws:iam::123456789012:root
  LazyZstd:
    Type: String
    Description: Whether zstd layers start lazily. Turn it on only if no node pulls with nerdctl.
    Default: "false"
    AllowedValues: ["true", "false"]
  Replicas:
    Type: Number
    Description: >-
      A deployment runs half as many again for a while. All their cores count towards the account's quota "Fargate
      On-Demand vCPU resource count", which is 6 in a new account.
    Default: 2
    MinValue: 2
  Size:
    Type: String
    Description: The number of cores for each replica
    Default: "2"
    AllowedValues: ["2", "4", "8", "16"]
  Redirect:
    Type: String
    Description: background sends nodes to ECR's or the bucket's signed URLs for what no start waits for
    Default: background
    AllowedValues: [never, background, saturated, always]
  StayInZone:
    Type: String
    Description: true saves the charge for traffic between zones. Every zone that has nodes then needs two replicas.
    Default: "false"
    AllowedValues: ["true", "false"]
  Architecture:
    Type: String
    Default: X86_64
    AllowedValues: [X86_64, ARM64]

Rules:
  CredentialsNeedTls:
    RuleCondition: !Equals [!Ref Access, passthrough]
    Assertions:
      - Assert: !Not [!Equals [!Ref Certificate, ""]]
        AssertDescription: passthrough carries nodes' credentials, so it needs a Certificate
  AdminNeedsAName:
    RuleCondition: !Not [!Equals [!Ref AdminCertificate, ""]]
    Assertions:
      - Assert: !Not [!Equals [!Ref AdminName, ""]]
        AssertDescription: AdminCertificate needs an AdminName

Mappings:
  # AWS states no network rate for Fargate. Rate is four fifths of what an m5 instance with as many cores sustains.
  Sizes:
    "2": { Cpu: "2048", Memory: "8192", Rate: 62MB }
    "4": { Cpu: "4096", Memory: "16384", Rate: 125MB }
    "8": { Cpu: "8192", Memory: "32768", Rate: 250MB }
    "16": { Cpu: "16384", Memory: "65536", Rate: 500MB }

Conditions:
  HasTls: !Not [!Equals [!Ref Certificate, ""]]
  HasName: !Not [!Equals [!Ref Name, ""]]
  HasAdmin: !Not [!Equals [!Ref AdminCertificate, ""]]
  HasScrapers: !Not [!Equals [!Ref MetricsCidr, ""]]
  HasUrl: !Or [!Condition HasName, !Not [!Condition HasTls]]
  HasRouteTables: !Not [!Equals [!Join ["", !Ref RouteTables], ""]]
  StaysInZone: !Equals [!Ref StayInZone, "true"]
  IsChina: !Equals [!Ref AWS::Partition, aws-cn]
  HasOthers: !Not [!Equals [!Ref OtherUpstreams, ""]]

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    # The bucket outlives the stack, because running containers depend on its records.
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        { BlockPublicAcls: true, BlockPublicPolicy: true, IgnorePublicAcls: true, RestrictPublicBuckets: true }
      LifecycleConfiguration:
        Rules:
          - { Id: chunks, Status: Enabled, Prefix: soci/chunks/, ExpirationInDays: 14 }
          - { Id: leases, Status: Enabled, Prefix: soci/leases/, ExpirationInDays: 1 }
          - { Id: uploads, Status: Enabled, AbortIncompleteMultipartUpload: { DaysAfterInitiation: 1 } }
  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition: { Bool: { aws:SecureTransport: "false" } }

  S3Gateway:
    Type: AWS::EC2::VPCEndpoint
    Condition: HasRouteTables
    Properties:
      VpcEndpointType: Gateway
      # The name has no prefix in China either.
      ServiceName: !Sub com.amazonaws.${AWS::Region}.s3
      VpcId: !Ref Vpc
      RouteTableIds: !Ref RouteTables

  FailedPushes:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties: { SqsManagedSseEnabled: true, MessageRetentionPeriod: 1209600 }
  Pushes:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 86400
      RedrivePolicy: { deadLetterTargetArn: !GetAtt FailedPushes.Arn, maxReceiveCount: 20 }
  PushRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ecr]
        detail-type: [ECR Image Action, ECR Replication Action]
        detail:
          action-type: [PUSH, REPLICATE]
          result: [SUCCESS]
          repository-name: [{ wildcard: !Ref WarmOnPush }]
      Targets: [{ Id: queue, Arn: !GetAtt Pushes.Arn }]
  PushesPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref Pushes]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: events.amazonaws.com }
            Action: sqs:SendMessage
            Resource: !GetAtt Pushes.Arn
            Condition: { ArnEquals: { aws:SourceArn: !GetAtt PushRule.Arn } }

  AdminToken:
    Type: AWS::SecretsManager::Secret
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      GenerateSecretString: { PasswordLength: 40, ExcludePunctuation: true }
  Logs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties: { RetentionInDays: 30 }

  ProxyRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: ecs-tasks.amazonaws.com }
            Action: sts:AssumeRole
            Condition: { StringEquals: { aws:SourceAccount: !Ref AWS::AccountId } }
      Policies:
        - PolicyName: proxy
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - { Effect: Allow, Action: ecr:GetAuthorizationToken, Resource: "*" }
              - Effect: Allow
                Action:
                  - ecr:BatchGetImage
                  - ecr:GetDownloadUrlForLayer
                  - ecr:ListImages
                  # The first pull from a pull-through repository needs these two.
                  - ecr:BatchImportUpstreamImage
                  - ecr:CreateRepository
                Resource: !Sub arn:${AWS::Partition}:ecr:${AWS::Region}:${AWS::AccountId}:repository/${Repositories}
              - { Effect: Allow, Action: s3:ListBucket, Resource: !GetAtt Bucket.Arn }
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource: !Sub ${Bucket.Arn}/soci/*
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:ChangeMessageVisibility, sqs:DeleteMessage]
                Resource: !GetAtt Pushes.Arn
  LaunchRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: ecs-tasks.amazonaws.com }
            Action: sts:AssumeRole
            Condition: { StringEquals: { aws:SourceAccount: !Ref AWS::AccountId } }
      Policies:
        - PolicyName: launch
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - { Effect: Allow, Action: ecr:GetAuthorizationToken, Resource: "*" }
              - Effect: Allow
                Action:
                  - ecr:BatchCheckLayerAvailability
                  - ecr:BatchGetImage
                  - ecr:GetDownloadUrlForLayer
                  # The first pull from a pull-through repository needs these two.
                  - ecr:BatchImportUpstreamImage
                  - ecr:CreateRepository
                Resource: !Sub
                  - arn:${AWS::Partition}:ecr:${AWS::Region}:${AWS::AccountId}:repository/${Repository}
                  - Repository: !If
                      - IsChina
                      - !Select [0, !Split [":", !Select [1, !Split [".amazonaws.com.cn/", !Ref Image]]]]
                      - !Select [0, !Split [":", !Select [1, !Split [".amazonaws.com/", !Ref Image]]]]
              - { Effect: Allow, Action: [logs:CreateLogStream, logs:PutLogEvents], Resource: !GetAtt Logs.Arn }
              - { Effect: Allow, Action: secretsmanager:GetSecretValue, Resource: !Ref AdminToken }

  BalancerGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The soci-proxy load balancer
      VpcId: !Ref Vpc
      SecurityGroupIngress:
        - { IpProtocol: tcp, FromPort: !If [HasTls, 443, 80], ToPort: !If [HasTls, 443, 80], CidrIp: !Ref VpcCidr }
  ReplicaGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The soci-proxy replicas
      VpcId: !Ref Vpc
      SecurityGroupIngress:
        # Only the load balancer may connect, because the proxy trusts the client address in the PROXY header.
        - { IpProtocol: tcp, FromPort: 5000, ToPort: 5000, SourceSecurityGroupId: !Ref BalancerGroup }
        - !If
          - HasAdmin
          - { IpProtocol: tcp, FromPort: 5001, ToPort: 5001, SourceSecurityGroupId: !Ref AdminGroup }
          - !Ref AWS::NoValue
        - !If
          - HasScrapers
          - { IpProtocol: tcp, FromPort: 5001, ToPort: 5001, CidrIp: !Ref MetricsCidr }
          - !Ref AWS::NoValue
  Balancer:
    Type: AWS::ElasticLoadBalancingV2::LoadBalancer
    Properties:
      Type: network
      Scheme: internal
      Subnets: !Ref Subnets
      SecurityGroups: [!Ref BalancerGroup]
      EnforceSecurityGroupInboundRulesOnPrivateLinkTraffic: "off"
      # An endpoint sends a zone's traffic to that zone, which fails if it stays there and finds no replica.
      LoadBalancerAttributes:
        - { Key: load_balancing.cross_zone.enabled, Value: !If [StaysInZone, "false", "true"] }
        - Key: dns_record.client_routing_policy
          Value: !If [StaysInZone, availability_zone_affinity, any_availability_zone]
  Zone:
    Type: AWS::Route53::HostedZone
    Condition: HasName
    Properties:
      Name: !Ref Name
      VPCs: [{ VPCId: !Ref Vpc, VPCRegion: !Ref AWS::Region }]
  Record:
    Type: AWS::Route53::RecordSet
    Condition: HasName
    Properties:
      HostedZoneId: !Ref Zone
      Name: !Ref Name
      Type: A
      AliasTarget: { HostedZoneId: !GetAtt Balancer.CanonicalHostedZoneID, DNSName: !GetAtt Balancer.DNSName }
  Targets:
    Type: AWS::ElasticLoadBalancingV2::TargetGroup
    Properties:
      VpcId: !Ref Vpc
      TargetType: ip
      Protocol: TCP
      Port: 5000
      # Health checks use the pull port, because they carry a PROXY header too and the admin port accepts none.
      HealthCheckProtocol: HTTP
      HealthCheckPath: /v2/
      Matcher: { HttpCode: "200,401" }
      HealthCheckIntervalSeconds: 10
      HealthCheckTimeoutSeconds: 5
      HealthyThresholdCount: 2
      TargetGroupAttributes:
        - { Key: proxy_protocol_v2.enabled, Value: "true" }
        - { Key: preserve_client_ip.enabled, Value: "false" }
        - { Key: deregistration_delay.timeout_seconds, Value: "60" }
        - { Key: deregistration_delay.connection_termination.enabled, Value: "false" }
  Listener:
    Type: AWS::ElasticLoadBalancingV2::Listener
    Properties:
      LoadBalancerArn: !Ref Balancer
      Protocol: !If [HasTls, TLS, TCP]
      Port: !If [HasTls, 443, 80]
      Certificates: !If [HasTls, [{ CertificateArn: !Ref Certificate }], !Ref AWS::NoValue]
      SslPolicy: !If [HasTls, ELBSecurityPolicy-TLS13-1-2-2021-06, !Ref AWS::NoValue]
      DefaultActions: [{ Type: forward, TargetGroupArn: !Ref Targets }]
  EndpointService:
    Type: AWS::EC2::VPCEndpointService
    Properties:
      NetworkLoadBalancerArns: [!Ref Balancer]
      AcceptanceRequired: false
  EndpointConsumers:
    Type: AWS::EC2::VPCEndpointServicePermissions
    Properties:
      ServiceId: !Ref EndpointService
      AllowedPrincipals: !Ref Consumers

  # The admin API has a load balancer of its own, because every consumer's endpoint reaches every port of the first.
  AdminGroup:
    Type: AWS::EC2::SecurityGroup
    Condition: HasAdmin
    Properties:
      GroupDescription: The load balancer of the soci-proxy admin API
      VpcId: !Ref Vpc
      SecurityGroupIngress: [{ IpProtocol: tcp, FromPort: 443, ToPort: 443, CidrIp: !Ref VpcCidr }]
  AdminBalancer:
    Type: AWS::ElasticLoadBalancingV2::LoadBalancer
    Condition: HasAdmin
    Properties:
      Type: network
      Scheme: internal
      Subnets: !Ref Subnets
      SecurityGroups: [!Ref AdminGroup]
      LoadBalancerAttributes: [{ Key: load_balancing.cross_zone.enabled, Value: "true" }]
  AdminTargets:
    Type: AWS::ElasticLoadBalancingV2::TargetGroup
    Condition: HasAdmin
    Properties:
      VpcId: !Ref Vpc
      TargetType: ip
      Protocol: TCP
      Port: 5001
      HealthCheckProtocol: HTTP
      HealthCheckPath: /healthz
      HealthCheckIntervalSeconds: 10
      HealthCheckTimeoutSeconds: 5
      HealthyThresholdCount: 2
      TargetGroupAttributes: [{ Key: deregistration_delay.timeout_seconds, Value: "60" }]
  AdminListener:
    Type: AWS::ElasticLoadBalancingV2::Listener
    Condition: HasAdmin
    Properties:
      LoadBalancerArn: !Ref AdminBalancer
      Protocol: TLS
      Port: 443
      Certificates: [{ CertificateArn: !Ref AdminCertificate }]
      SslPolicy: ELBSecurityPolicy-TLS13-1-2-2021-06
      DefaultActions: [{ Type: forward, TargetGroupArn: !Ref AdminTargets }]
  AdminZone:
    Type: AWS::Route53::HostedZone
    Condition: HasAdmin
    Properties:
      Name: !Ref AdminName
      VPCs: [{ VPCId: !Ref Vpc, VPCRegion: !Ref AWS::Region }]
  AdminRecord:
    Type: AWS::Route53::RecordSet
    Condition: HasAdmin
    Properties:
      HostedZoneId: !Ref AdminZone
      Name: !Ref AdminName
      Type: A
      AliasTarget: { HostedZoneId: !GetAtt AdminBalancer.CanonicalHostedZoneID, DNSName: !GetAtt AdminBalancer.DNSName }

  Cluster:
    Type: AWS::ECS::Cluster
  Task:
    Type: AWS::ECS::TaskDefinition
    Properties:
      RequiresCompatibilities: [FARGATE]
      NetworkMode: awsvpc
      RuntimePlatform: { OperatingSystemFamily: LINUX, CpuArchitecture: !Ref Architecture }
      Cpu: !FindInMap [Sizes, !Ref Size, Cpu]
      Memory: !FindInMap [Sizes, !Ref Size, Memory]
      EphemeralStorage: { SizeInGiB: 200 }
      TaskRoleArn: !GetAtt ProxyRole.Arn
      ExecutionRoleArn: !GetAtt LaunchRole.Arn
      Volumes: [{ Name: cache }]
      ContainerDefinitions:
        - Name: soci-proxy
          Image: !Ref Image
          ReadonlyRootFilesystem: true
          LinuxParameters: { Capabilities: { Drop: [ALL] } }
          MountPoints: [{ SourceVolume: cache, ContainerPath: /var/cache/soci-proxy }]
          PortMappings: [{ ContainerPort: 5000 }, { ContainerPort: 5001 }]
          StopTimeout: 40
          Secrets: [{ Name: SOCI_PROXY_ADMIN_TOKEN, ValueFrom: !Ref AdminToken }]
          Environment:
            - Name: SOCI_PROXY_UPSTREAM
              Value: !Sub
                - ${AWS::AccountId}.dkr.ecr.${AWS::Region}.${AWS::URLSuffix}${Others}
                - Others: !If [HasOthers, !Sub ",${OtherUpstreams}", ""]
            - { Name: SOCI_PROXY_ACCESS, Value: !Ref Access }
            - { Name: SOCI_PROXY_LAZY_ZSTD, Value: !Ref LazyZstd }
            - { Name: SOCI_PROXY_REDIRECT, Value: !Ref Redirect }
            - { Name: SOCI_PROXY_SATURATED_AT, Value: !FindInMap [Sizes, !Ref Size, Rate] }
            - { Name: SOCI_PROXY_BUCKET, Value: !Sub "s3://${Bucket}/soci" }
            - { Name: SOCI_PROXY_QUEUE, Value: !Ref Pushes }
            - { Name: SOCI_PROXY_CACHE_SIZE, Value: 180GiB }
            - { Name: SOCI_PROXY_PROXY_PROTOCOL_FROM, Value: !Ref VpcCidr }
            - { Name: SOCI_PROXY_LOG_FORMAT, Value: json }
          LogConfiguration:
            LogDriver: awslogs
            Options: { awslogs-group: !Ref Logs, awslogs-region: !Ref AWS::Region, awslogs-stream-prefix: replica, mode: non-blocking }
  Service:
    Type: AWS::ECS::Service
    DependsOn: Listener
    Properties:
      Cluster: !Ref Cluster
      TaskDefinition: !Ref Task
      LaunchType: FARGATE
      DesiredCount: !Ref Replicas
      AvailabilityZoneRebalancing: ENABLED
      HealthCheckGracePeriodSeconds: 60
      DeploymentConfiguration:
        MinimumHealthyPercent: 100
        MaximumPercent: 150
        DeploymentCircuitBreaker: { Enable: true, Rollback: true }
      NetworkConfiguration:
        AwsvpcConfiguration: { Subnets: !Ref Subnets, SecurityGroups: [!Ref ReplicaGroup] }
      LoadBalancers:
        - { TargetGroupArn: !Ref Targets, ContainerName: soci-proxy, ContainerPort: 5000 }
        - !If
          - HasAdmin
          - { TargetGroupArn: !Ref AdminTargets, ContainerName: soci-proxy, ContainerPort: 5001 }
          - !Ref AWS::NoValue
      # ECS takes a target group only once it has a listener, and DependsOn cannot name a resource with a condition.
      Tags: !If [HasAdmin, [{ Key: admin-listener, Value: !Ref AdminListener }], !Ref AWS::NoValue]

Outputs:
  ServiceName:
    Description: The value for the ServiceName parameter of endpoint.yaml
    Value: !Sub
      - ${Prefix}com.amazonaws.vpce.${AWS::Region}.${EndpointService}
      - Prefix: !If [IsChina, cn., ""]
  Proxy:
    Condition: HasUrl
    Description: The value for node-config --proxy on nodes in this VPC
    Value: !Sub
      - ${Scheme}://${Host}
      - Scheme: !If [HasTls, https, http]
        Host: !If [HasName, !Ref Name, !GetAtt Balancer.DNSName]
  Balancer:
    Description: The load balancer's own DNS name. No certificate matches it, so nodes can use it only without TLS.
    Value: !GetAtt Balancer.DNSName
  Cluster:
    Description: The ECS cluster
    Value: !Ref Cluster
  Admin:
    Condition: HasAdmin
    Description: The status page, and the value for --admin
    Value: !Sub https://${AdminName}
  AdminToken:
    Description: The secret that holds the token for the status page and the admin API
    Value: !Ref AdminToken
  Bucket:
    Value: !Ref Bucket
